// Numbers for people. What is unknown shows as a dash, never as zero.

const orDash = (format) => (value, ...rest) => (Number.isFinite(value) ? format(value, ...rest) : "–");
const threeDigits = { maximumSignificantDigits: 3 };

export const count = orDash((value) => Math.round(value).toLocaleString("en"));
export const compact = orDash((value) => value.toLocaleString("en", { notation: "compact", ...threeDigits }));
// Only what is whole reads 100%.
export const percent = orDash((value) => `${value < 1 ? Math.min(99, Math.round(value * 100)) : count(value * 100)}%`);
export const seconds = orDash((value) =>
  value < 1 ? `${Math.round(value * 1000)} ms` : `${value.toLocaleString("en", threeDigits)} s`);

export const money = orDash((nanos, currency) => {
  const digits = nanos > 0 && nanos < 1e7 ? { maximumSignificantDigits: 2 } : {};
  return (nanos / 1e9).toLocaleString("en", { style: "currency", currency, ...digits });
});

export const compactMoney = orDash((nanos, currency) =>
  (nanos / 1e9).toLocaleString("en", { style: "currency", currency, notation: "compact", ...threeDigits }));

const dateOf = (time) => new Date(time * 1000);
export const clock = (time) => dateOf(time).toLocaleTimeString("en", { hourCycle: "h23" });
export const day = (time) => dateOf(time).toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });
export const moment = (time) => dateOf(time).toLocaleString("en", { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });
export const recentMoment = (time) => (dateOf(time).toDateString() === new Date().toDateString() ? clock(time) : moment(time));
export const isoMinute = (time) => dateOf(time).toISOString().slice(0, 16);
export const words = (code) => code.replaceAll("_", " ");
export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
