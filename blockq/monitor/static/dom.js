// Builds the page. Strings only ever become text nodes, so users' text is never read as markup.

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
  const target = byId(id);
  const fresh = target.cloneNode(false);
  fresh.append(...children);
  patch(target, fresh);
}

function patch(old, fresh) {
  const pairs = [...fresh.childNodes].map((child, index) => [old.childNodes[index], child]);
  while (old.childNodes.length > pairs.length) old.lastChild.remove();
  for (const [was, now] of pairs) {
    if (!was) old.append(now);
    else if (was.cloneNode(false).isEqualNode(now.cloneNode(false))) patch(was, now);
    else was.replaceWith(now);
  }
}

// Text of any length and direction, kept to its own cell.
export function clipped(text, tag = "bdi") {
  return Object.assign(el(tag, "clipped", text), { title: text });
}

export function meter(...parts) {
  const bars = parts.map(([share, tone]) => {
    const bar = el("span", tone);
    bar.style.width = `${(100 * share).toFixed(1)}%`;
    return bar;
  });
  return el("span", "meter", ...bars);
}

export function table(headings, rows, whenEmpty) {
  if (!rows.length) return el("p", "empty", whenEmpty);
  // A narrow window has no row of headings, and shows each cell's own.
  const cell = (content, column) => el("td", "", el("small", "label", headings[column]), content);
  const head = el("thead", "", el("tr", "", ...headings.map((heading) => el("th", "", heading))));
  return el("table", "", head, el("tbody", "", ...rows.map((cells) => el("tr", "", ...cells.map(cell)))));
}
