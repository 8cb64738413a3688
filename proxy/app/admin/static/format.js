// Numbers and times as text. Days of spend are UTC, as budgets are; moments are in the reader's own zone.

const number = (options) => new Intl.NumberFormat("en-US", options).format;
const dollars = (options) => number({ style: "currency", currency: "USD", ...options });
const date = (options) => {
  const { format } = new Intl.DateTimeFormat("en-US", { hourCycle: "h23", ...options });
  return (time) => format(new Date(time));
};

export const DAY = 86_400_000;

const cents = dollars();
const exact = dollars({ maximumFractionDigits: 12, trailingZeroDisplay: "stripIfInteger" });
const thousands = dollars({ notation: "compact", maximumSignificantDigits: 3 });
const fractionOfACent = dollars({ maximumSignificantDigits: 2 });

export const usd = (amount) => (amount > 1e-10 && amount < 0.01 ? fractionOfACent : cents)(amount);
export const roundUsd = (amount) => (amount < 1000 ? exact : thousands)(amount);
export const whole = number();
export const compact = number({ notation: "compact", maximumSignificantDigits: 3 });
export const percent = (share) => (Number.isFinite(share) ? `${(share * 100).toFixed(1)}%` : "–");
export const plural = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;

export const utcDay = date({ month: "short", day: "numeric", timeZone: "UTC" });
export const utcDate = date({ dateStyle: "medium", timeZone: "UTC" });
export const utcDates = (first, last) =>
  new Intl.DateTimeFormat("en-US", { dateStyle: "medium", timeZone: "UTC" }).formatRange(first, last);
export const utcMonth = date({ month: "long", year: "numeric", timeZone: "UTC" });
export const clock = date({ hour: "2-digit", minute: "2-digit" });
export const moment = date({ month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
export const exactMoment = date({ dateStyle: "medium", timeStyle: "long" });

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60_000) return `${Number((ms / 1000).toFixed(1))} s`;
  const minutes = Math.round(ms / 60_000);
  return minutes < 60 ? `${minutes} min` : `${whole(Math.floor(minutes / 60))} h ${minutes % 60} min`;
}

/** `tools-changed` as `Tools changed`. */
export const words = (code) => code.charAt(0).toUpperCase() + code.slice(1).replaceAll("-", " ");
