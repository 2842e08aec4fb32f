import type { FastifyReply, FastifyRequest } from 'fastify';
import { finished } from 'node:stream/promises';
import { z } from 'zod';
import { hangUp } from '../http';
import type { Api } from './schemas';

/** A longer wait is cut to this. */
const MAX_WAIT_SEC = 3600;
const STALLED_MS = 3000;

export const waitSchema = z.object({
  wait: z.coerce.number().min(0).default(0).describe('Seconds to hold the request while it is unfinished.'),
});

/** Calls `wait` with a signal that aborts after `waitSec`, if given, or when the client or the gateway leaves. */
export async function longPoll<T>(
  waitSec: number | null,
  reply: FastifyReply,
  closing: AbortSignal,
  wait: (signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const over = new AbortController();
  const end = (): void => over.abort();
  const timer = waitSec === null ? undefined : setTimeout(end, 1000 * Math.min(waitSec, MAX_WAIT_SEC));
  if (waitSec === 0) end();
  hangUp(reply).addEventListener('abort', end);
  closing.addEventListener('abort', end);
  try {
    return await wait(over.signal);
  } finally {
    clearTimeout(timer);
    closing.removeEventListener('abort', end);
  }
}

/** For routes that read their bodies themselves, whatever the type. A web page cannot send a PUT unasked. */
export function takeStreams(app: Api, declare: (streams: Api) => unknown): void {
  void app.register((streams: Api, _options, done) => {
    streams.removeAllContentTypeParsers();
    streams.addContentTypeParser('*', (_request, _payload, parsed) => parsed(null));
    declare(streams);
    done();
  });
}

/** A client that is cut off while it sends sees a broken connection rather than its refusal, and tries again. */
export async function hearOut({ raw }: FastifyRequest): Promise<void> {
  if (raw.complete) return;
  const stalled = new AbortController();
  const timer = setTimeout(() => stalled.abort(), STALLED_MS);
  raw.unpipe().on('data', () => timer.refresh());
  await finished(raw.resume(), { signal: stalled.signal }).catch(() => undefined);
  clearTimeout(timer);
}
