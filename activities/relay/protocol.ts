/** What a worker and the relay say to each other: a line of JSON for each frame, and after a call's line its body. A running relay may meet a later release's worker. */
import { z } from 'zod';
import { jsonOrNull } from '../../core/parse';

/** For one request's body, and for all that are under way. */
export const LIMITS = { bytes: 16 * 2 ** 20, allBytes: 64 * 2 ** 20, calls: 256 };

/** What keeps a streamed answer alive. Each stream begins with `opening`. In both, `{id}` stands for the call's. */
export interface Hold {
  opening: string;
  beat: string;
}

export interface RelayConfig {
  /** The program's API key. */
  key: string;
  /** The worker's. */
  secret: string;
  holds: Record<string, Hold>;
  limits: typeof LIMITS;
}

const fromRelaySchema = z.discriminatedUnion('type', [
  z.object({ type: z.literal('hello'), version: z.literal(1), own_ms: z.number() }),
  z.object({
    type: z.literal('call'),
    id: z.uuid(),
    /** Without `/v1`. */
    path: z.string(),
    headers: z.record(z.string(), z.string()),
    waited_ms: z.number(),
    bytes: z.int().min(0).max(LIMITS.bytes),
  }),
]);

export type FromRelay = z.output<typeof fromRelaySchema>;
export type Call = Extract<FromRelay, { type: 'call' }> & { body: Buffer };

export interface Answer {
  status: number;
  streamed?: boolean;
  body: string;
  /** In place of `body`, if keep-alives have already begun an answer with status 200. */
  late?: string | undefined;
}

/** Node's own limit on a request's headers is 16 KiB. */
const MAX_LINE_BYTES = 128 * 1024;

/** Gives a function that takes the relay's bytes as they come. It returns false for what no relay would send. */
export function frameReader(take: (frame: FromRelay, body: Buffer) => void): (chunk: Buffer) => boolean {
  let [chunks, size]: [Buffer[], number] = [[], 0];
  let frame: FromRelay | undefined;
  const wanted = (): number => (frame?.type === 'call' ? frame.bytes : 0);
  return (chunk) => {
    chunks.push(chunk);
    size += chunk.length;
    if (size < wanted()) return true;
    let rest = Buffer.concat(chunks);
    for (;;) {
      const end = frame ? wanted() : rest.indexOf('\n') + 1;
      if (frame ? rest.length < end : end === 0) break;
      const part = rest.subarray(0, end);
      rest = rest.subarray(end);
      if (frame) take(frame, part);
      frame = frame ? undefined : fromRelaySchema.safeParse(jsonOrNull(part.toString())).data;
    }
    [chunks, size] = [[rest], rest.length];
    return frame !== undefined || size <= MAX_LINE_BYTES;
  };
}
