import { randomUUID } from 'node:crypto';
import { despiteOutage } from '../../../client/waiting';
import { CALLER_LABEL, hasLabels, RECEIVED_LABEL } from '../../../core/names';
import { labelsSchema, type TrialRequest } from '../../../core/request';
import { isFinal, type Trial } from '../../../core/result';
import { cancelLabelled } from '../../../temporal/visibility';
import type { Gateway } from '../gateway';
import type { Status } from '../status';
import { Presence } from './presence';
import { MILES_LABEL } from './request';
import { emptyResponse, runResponse, type RunResponse } from './response';

/** How long a cancelled call waits for its trial's cleanup before it answers. */
const CLEANUP_WAIT_MS = 10_000;

export const RUN_TRIALS = { [MILES_LABEL.route]: 'run' };

/** The `/run` calls that this gateway holds open. */
export class Calls {
  private readonly open = new Map<string, { labels: Record<string, string>; stop: AbortController }>();
  private readonly presence: Presence;

  constructor(
    private readonly gateway: Gateway,
    private readonly status: Status,
  ) {
    this.presence = new Presence(gateway);
    // Their callers cannot come back for them.
    gateway.closing.addEventListener('abort', () => this.stop(RUN_TRIALS));
  }

  /** Holds the call until its trial ends. */
  async run(request: TrialRequest, hungUp: AbortSignal): Promise<RunResponse> {
    const id = `run-${randomUUID()}`;
    const call = { labels: labelsSchema.parse(request.labels ?? {}), stop: new AbortController() };
    this.open.set(id, call);
    try {
      return await this.see(id, request, AbortSignal.any([hungUp, call.stop.signal]));
    } finally {
      this.open.delete(id);
    }
  }

  /** Cancels the matching `/run` trials of every gateway. Returns how many there were. */
  async flush(labels: Record<string, string>): Promise<number> {
    const { client, store, taskQueue } = this.gateway.trials;
    const own = this.stop(labels);
    const count = new Set([...own, ...(await cancelLabelled(client, store, taskQueue, labels))]).size;
    this.gateway.log.info({ labels, count }, 'flushed');
    return count;
  }

  private stop(labels: Record<string, string>): string[] {
    const matching = [...this.open].filter(([, call]) => hasLabels(call.labels, labels));
    for (const [, call] of matching) call.stop.abort();
    return matching.map(([id]) => id);
  }

  private async see(id: string, request: TrialRequest, stop: AbortSignal): Promise<RunResponse> {
    const { trials, timeouts, miles, log, closing, pins, tasksDir } = this.gateway;
    const deadline_from = Date.now();
    const pinned = await pins.pinNamed(tasksDir, request.task);
    const origin = { timeouts, task_timeouts: miles.taskTimeouts, deadline_from, pinned };
    const flushed = emptyResponse('Flushed', { status: 'aborted', trial_id: id, error: null });
    // miles makes one attempt, and an error costs it the whole group. So an outage is waited out here.
    try {
      await despiteOutage(() => this.status.makeRoom(1), stop);
      return await this.presence.during(stop, async (callerId) => {
        const labelled = {
          ...request,
          labels: {
            ...request.labels,
            [CALLER_LABEL]: callerId,
            [RECEIVED_LABEL]: new Date(deadline_from).toISOString(),
          },
        };
        let trial: Trial | undefined;
        try {
          stop.throwIfAborted();
          await despiteOutage(() => trials.submit(id, labelled, origin), stop);
          trial = await trials.wait(id, stop);
        } catch (error) {
          if (!stop.aborted) throw error;
        }
        if (trial && isFinal(trial)) return runResponse(trial);
        log.info({ trial: id }, 'cancelling a /run trial: it was flushed, or its caller has gone');
        if (await despiteOutage(() => trials.cancel(id), closing))
          trial = await trials.wait(id, AbortSignal.timeout(CLEANUP_WAIT_MS));
        return trial && isFinal(trial) ? runResponse(trial) : flushed;
      });
    } catch (error) {
      if (stop.aborted) return flushed;
      throw error;
    }
  }
}
