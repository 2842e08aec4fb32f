import { Context } from '@temporalio/activity';
import { HEARTBEATS_PER_TIMEOUT } from '../../core/deadlines';

/** Heartbeats from a timer while `work` runs, so that only a dead or frozen worker goes silent. */
export async function heartbeating<T>(
  work: () => Promise<T>,
  details: () => unknown = () => undefined,
): Promise<T> {
  const context = Context.current();
  const { heartbeatTimeoutMs } = context.info;
  if (!heartbeatTimeoutMs) return work();
  const timer = setInterval(() => context.heartbeat(details()), heartbeatTimeoutMs / HEARTBEATS_PER_TIMEOUT);
  try {
    return await work();
  } finally {
    clearInterval(timer);
  }
}
