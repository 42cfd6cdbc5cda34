// Numbers for people.

export const count = (number) => number.toLocaleString();

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** It has no currency, as that is whichever the prices are in. */
export const cost = (amount) =>
  amount.toLocaleString([], amount >= 1 ? { minimumFractionDigits: 2, maximumFractionDigits: 2 } : { maximumSignificantDigits: 3 });

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 100) return `${seconds.toFixed(1)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${count(Math.round((10 * bytes) / 1024 ** power) / 10)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function spending({ input_tokens = 0, output_tokens = 0, cache_read_tokens = 0, cost: amount = 0 }) {
  const cached = cache_read_tokens ? ` (${count(cache_read_tokens)} cached)` : "";
  const tokens = input_tokens + output_tokens > 0 && `${count(input_tokens)} in${cached}, ${count(output_tokens)} out`;
  return [tokens, amount > 0 && `cost ${cost(amount)}`].filter(Boolean).join(" · ");
}
