import type { FastifyReply } from 'fastify';
import { z } from 'zod';

/** A longer wait is cut to this. */
const MAX_WAIT_SEC = 3600;

export const waitSchema = z.object({
  wait: z.coerce.number().min(0).default(0).describe('Seconds to hold the request while it is unfinished.'),
});

/** Aborts when the client hangs up. */
export function hangUp(reply: FastifyReply): AbortSignal {
  const controller = new AbortController();
  if (reply.raw.destroyed || reply.raw.socket?.destroyed) controller.abort();
  reply.raw.once('close', () => controller.abort());
  return controller.signal;
}

/** Calls `wait` with a signal that aborts after `waitSec`, or when the client or the gateway leaves. */
export async function longPoll<T>(
  waitSec: number,
  reply: FastifyReply,
  closing: AbortSignal,
  wait: (signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const seconds = Math.min(waitSec, MAX_WAIT_SEC);
  const over = new AbortController();
  const end = (): void => over.abort();
  const timer = setTimeout(end, 1000 * seconds);
  if (seconds === 0) end();
  hangUp(reply).addEventListener('abort', end);
  closing.addEventListener('abort', end);
  try {
    return await wait(over.signal);
  } finally {
    clearTimeout(timer);
    closing.removeEventListener('abort', end);
  }
}

export class HttpError extends Error {
  constructor(
    readonly statusCode: number,
    message: string,
  ) {
    super(message);
  }
}
