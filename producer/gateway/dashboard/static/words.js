// Figures as people read them.

const NONE = "–";
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const whole = (value) => Math.round(value).toLocaleString("en");
export const figure = (value) => (value >= 100 ? whole(value) : String(+value.toPrecision(3)));
export const compact = (value) => short.format(value);
export const percent = (share) => (share === null ? NONE : `${Math.round(100 * share)}%`);
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const moment = (time) => new Date(1000 * time).toLocaleString([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
export const milliseconds = (value) => duration(value && value / 1000);

export function duration(seconds) {
  if (seconds === null) return NONE;
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 99.5) return `${+seconds.toFixed(seconds < 9.95 ? 1 : 0)} s`;
  const minutes = Math.round(seconds / 60);
  if (minutes >= 48 * 60) return `${(minutes / 1440).toFixed(1)} days`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}
