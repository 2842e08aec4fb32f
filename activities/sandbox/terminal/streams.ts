/** This end of the streams of terminal.sh. */
import { once } from 'node:events';
import type { Readable, Writable } from 'node:stream';

const CODE_DIGITS = 3;

/** Sends all of `from`, and then its end. */
export async function sendInput(from: Readable, to: Writable, signal: AbortSignal): Promise<void> {
  try {
    for await (const chunk of from as AsyncIterable<Buffer>)
      if (!to.write(Buffer.concat([Buffer.from(`bytes ${chunk.length}\n`), chunk])))
        await once(to, 'drain', { signal });
  } finally {
    if (!signal.aborted) to.write('end\n');
  }
}

export const sendSize = (to: Writable, rows: number, columns: number): void =>
  void to.write(`size ${rows} ${columns}\n`);

/** Where `mark`, or as much of it as there is room for, begins. */
function startOf(mark: Buffer, bytes: Buffer): number {
  const whole = bytes.indexOf(mark);
  if (whole >= 0) return whole;
  for (let at = Math.max(bytes.length - mark.length + 1, 0); at < bytes.length; at++)
    if (bytes.subarray(at).equals(mark.subarray(0, bytes.length - at))) return at;
  return bytes.length;
}

/** Copies what comes before the mark, and gives the exit code after it. Undefined if the stream ends without one. */
export async function receiveOutput(from: Readable, to: Writable, word: string): Promise<number | undefined> {
  // No text ends with this byte, so a prompt is never held back.
  const mark = Buffer.concat([Buffer.of(0xff), Buffer.from(word)]);
  let held = Buffer.alloc(0);
  for await (const chunk of from.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>) {
    const bytes = Buffer.concat([held, chunk]);
    const at = startOf(mark, bytes);
    held = bytes.subarray(at);
    if (at > 0)
      await new Promise<void>((resolve, reject) =>
        to.write(bytes.subarray(0, at), (error) => (error ? reject(error) : resolve())),
      );
    if (held.length >= mark.length + CODE_DIGITS)
      return Number(held.toString('latin1', mark.length, mark.length + CODE_DIGITS));
  }
  return undefined;
}
