import { createInterface } from 'node:readline';
import { addAbortSignal, Readable } from 'node:stream';
import { stripVTControlCharacters } from 'node:util';
import { z } from 'zod';
import { messageOf } from '../../../core/errors';
import type { ImageFailure } from '../registry';
import { statusOf } from './engine';

const eventSchema = z.object({
  id: z.string().optional(),
  errorDetail: z.object({ message: z.string().optional() }).optional(),
  /** Deprecated. */
  error: z.string().optional(),
  stream: z.string().default(''),
  aux: z.unknown().optional(),
});

/** The values of one length-delimited field of a protobuf message. dockerode's own reader leaves logs in base64. */
function* valuesOf(field: number, message: Buffer): Generator<Buffer> {
  let at = 0;
  const varint = (): number => {
    const byte = message[at++] ?? 0;
    return byte < 128 ? byte : byte - 128 + 128 * varint();
  };
  while (at < message.length) {
    const [tag, length] = [varint(), varint()];
    // BuildKit's other fields are varints, which that has consumed.
    if (tag % 8 !== 2) continue;
    if (tag >> 3 === field) yield message.subarray(at, at + length);
    at += length;
  }
}

function logOf({ id, stream, aux }: z.output<typeof eventSchema>): string {
  if (id !== 'moby.buildkit.trace' || typeof aux !== 'string') return stream;
  // StatusResponse.logs, then VertexLog.msg.
  return [...valuesOf(3, Buffer.from(aux, 'base64'))].flatMap((log) => [...valuesOf(4, log)]).join('');
}

/** Reads a build's or pull's progress to its end. Returns what the engine said if it failed. */
export async function follow(
  started: Promise<NodeJS.ReadableStream>,
  signal: AbortSignal,
): Promise<ImageFailure | undefined> {
  let response: NodeJS.ReadableStream;
  try {
    response = await started;
  } catch (error) {
    if (statusOf(error) === undefined) throw error;
    return { verdict: messageOf(error).trim() };
  }
  if (!(response instanceof Readable)) throw new TypeError('dockerode did not return a stream');
  const progress = addAbortSignal(signal, response);
  let tail = '';
  let failure: string | undefined;
  try {
    for await (const line of createInterface({ input: progress })) {
      if (line.trim() === '') continue;
      const event = eventSchema.parse(JSON.parse(line));
      tail = (tail + logOf(event)).slice(-1000);
      failure ??= event.errorDetail?.message ?? event.error;
    }
  } finally {
    // Only this event makes dockerode close a BuildKit session, whose socket would keep the process alive.
    // Destroyed first, or the half-read connection would be used again.
    if (!progress.readableEnded) progress.destroy().emit('end');
  }
  return failure === undefined ? undefined : { verdict: failure.trim(), log: stripVTControlCharacters(tail) };
}
