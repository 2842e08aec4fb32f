import { isGrpcServiceError, ServiceError, type Client } from '@temporalio/client';
import { setMaxListeners } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';

import { InputError } from '../core/errors';

const PAUSE_MS = 250;
/** gRPC's codes for an invalid argument, not found, permission denied, unimplemented and unauthenticated. */
const LASTING_CODES: number[] = [3, 5, 7, 12, 16];

export function isTemporalOutage(error: unknown): boolean {
  const cause = error instanceof ServiceError ? error.cause : error;
  return isGrpcServiceError(cause) && !LASTING_CODES.includes(cause.code);
}

/** Reads until `isDone` or until `signal` aborts, sleeping on the workflow's close in between. It rides out a Temporal outage. */
export async function waitForWorkflow<T>(
  client: Client,
  id: string,
  read: () => Promise<T>,
  isDone: (value: T) => boolean,
  signal: AbortSignal,
): Promise<T> {
  let latest: { value: T } | undefined;
  for (;;) {
    try {
      latest = { value: await read() };
      if (isDone(latest.value) || signal.aborted) return latest.value;
      // With each poll, the SDK leaves a listener on the signal that it is given.
      const own = AbortSignal.any([signal]);
      setMaxListeners(0, own);
      await client.withAbortSignal(own, () => client.workflow.getHandle(id).result());
    } catch (error) {
      // However the workflow closed, `read` tells. Only its own errors matter.
      if (error instanceof InputError || (!latest && (signal.aborted || !isTemporalOutage(error))))
        throw error;
      if (latest && signal.aborted) return latest.value;
      await sleep(PAUSE_MS);
    }
  }
}

/** Repeats a call that is safe to repeat for as long as Temporal is away, or until `signal` aborts. */
export async function despiteOutage<T>(call: () => Promise<T>, signal: AbortSignal): Promise<T> {
  for (;;) {
    try {
      return await call();
    } catch (error) {
      if (signal.aborted || !isTemporalOutage(error)) throw error;
      await sleep(PAUSE_MS);
    }
  }
}
