import type { TrialSpec } from './request';

const MARK = '[truncated]';

/** Keeps `maxLength` characters, and marks where the rest was. `side` is the part that goes. */
export function truncate(
  text: string,
  maxLength: number,
  side: TrialSpec['agent']['tool_response_truncate_side'],
): string {
  // A character is at most two units long, so only the ends need taking apart.
  const reach = 2 * maxLength + 2;
  const head = Array.from(text.slice(0, reach));
  if (head.length <= maxLength) return text;
  const tail = Array.from(text.slice(-reach));
  const fromHead = { left: 0, right: maxLength, middle: Math.ceil(maxLength / 2) }[side];
  const parts = [
    head.slice(0, fromHead).join(''),
    MARK,
    tail.slice(tail.length - maxLength + fromHead).join(''),
  ];
  return parts.filter((part) => part !== '').join('\n');
}
