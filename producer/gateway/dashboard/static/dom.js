// Builds the page. Strings only ever become text nodes, so users' text is never read as markup.

const NOTICE_MS = 8000;
const notices = {}; // the timer of each

export const byId = (id) => document.getElementById(id);

export function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Leaves alone what has not changed, so that a selection, a tooltip or the focus survives a refresh.
export function show(id, ...children) {
  const target = byId(id), focused = document.activeElement;
  const fresh = target.cloneNode(false);
  fresh.append(...children);
  patch(target, fresh);
  if (focused?.isConnected === false) {
    // Its row has moved or gone. The focus never passes to the button of another row.
    const same = [...target.querySelectorAll("button")].find((button) => button.value === focused.value);
    (same ?? target).focus({ preventScroll: true });
  }
}

// The second click of a double click would meet whatever the first has put under the pointer.
export const isSecondClick = (event) => event.detail > 1;

function patch(old, fresh) {
  const pairs = [...fresh.childNodes].map((child, index) => [old.childNodes[index], child]);
  while (old.childNodes.length > pairs.length) old.lastChild.remove();
  for (const [was, now] of pairs) {
    if (!was) old.append(now);
    else if (was.cloneNode(false).isEqualNode(now.cloneNode(false))) patch(was, now);
    else was.replaceWith(now);
  }
}

// Text of any length and direction. It wraps within its own cell, so all of it can be read.
export const wrapped = (text, tag = "bdi") => el(tag, "wrapped", text);

// A message, with what it has in backticks as code. A value that it quotes stays as it is.
export const prose = (text) =>
  text.split(/((?<!\w)'[^']*'(?!\w)|`[^`]+`)/).map((part, index) =>
    index % 2 && part.startsWith("`") ? el("code", "", part.slice(1, -1)) : part);

// Says what came of a click. It soon goes, since it would not stay true.
export function notify(id, text) {
  show(id, ...prose(text));
  clearTimeout(notices[id]);
  notices[id] = setTimeout(show, NOTICE_MS, id);
}

export function meter(...parts) {
  const bars = parts.map(([share, tone]) => {
    const bar = el("span", tone);
    bar.style.width = `${(100 * share).toFixed(1)}%`;
    return bar;
  });
  return el("span", "meter", ...bars);
}

export const measured = (text, ...parts) => el("span", "measured", meter(...parts), text);

// A row with more cells than there are headings gets a line of its own for the last one.
export function table(headings, rows, whenEmpty) {
  if (!rows.length) return el("p", "empty", whenEmpty);
  // A narrow table has no row of headings, and shows each cell's own.
  const cell = (cells) => (heading, column) => el("td", "", el("small", "label", heading), cells[column]);
  const note = (content) => el("tr", "note", Object.assign(el("td", "", content), { colSpan: headings.length }));
  const lines = rows.flatMap((cells) => [el("tr", "", ...headings.map(cell(cells))), ...cells.slice(headings.length).map(note)]);
  const head = el("thead", "", el("tr", "", ...headings.map((heading) => el("th", "", heading))));
  return el("table", "", head, el("tbody", "", ...lines));
}
