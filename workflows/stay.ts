import {
  CancellationScope,
  patched,
  proxyActivities,
  setCurrentDetails,
  workflowInfo,
} from '@temporalio/workflow';
import type { HostActivities, SlotActivities } from '../activities';
import type { Admission, Slot } from '../activities/phases/admit';
import type { Budget, Deadlines } from '../core/deadlines';
import { hostQueue, slotQueue } from '../core/names';
import { aheadOf } from '../core/start';
import { faultOf } from './failure';
import { askingOneHost, inSlotQueue, onHost } from './options';

export type HostCall<T> = (host: HostActivities, lease: string) => Promise<T>;

function askForSlot(host: string, admission: Admission): Promise<Slot> {
  const queue = hostQueue(workflowInfo().taskQueue, host);
  const options = askingOneHost(queue, `Ask host ${host}, which has the image, for a slot`);
  return proxyActivities<SlotActivities>(options).acquireSlot({ ...admission, isReferred: true });
}

/** A trial's time in one slot. It runs phases there, times them, and turns their failures into the trial's errors. */
export class Stay {
  slot?: Slot;
  /** Its sandboxes are known to be gone. */
  isClean = false;
  private hostIsLost = false;

  constructor(private readonly trial: { limits: Deadlines; findings: { timings: Record<string, number> } }) {}

  /** Whether there is a host to clean up on. */
  get hasHost(): boolean {
    return this.slot !== undefined && !this.hostIsLost;
  }

  async acquire(admission: Admission): Promise<Slot> {
    const { stay, spec } = admission;
    const hosts = proxyActivities<SlotActivities>({
      ...inSlotQueue(slotQueue(workflowInfo().taskQueue), this.trial.limits),
      // A trial that has moved has waited its turn once.
      ...(stay && { priority: aheadOf(spec.priority) }),
    });
    const slot = (this.slot = await this.timed('queue', () => hosts.acquireSlot(admission)));
    const host = slot.better_host;
    if (host === undefined || !patched('prefer-a-host-with-the-image')) return slot;
    // The reaper of the host that is not used frees its slot, as it does that of a superseded attempt.
    return (this.slot = await CancellationScope.nonCancellable(() =>
      askForSlot(host, admission).catch(() => slot),
    ));
  }

  phase<T>(timing: string, budget: Budget, summary: string, call: HostCall<T>): Promise<T> {
    const { slot } = this;
    if (!slot) throw new Error(`"${summary}" needs a slot`);
    setCurrentDetails(`${summary}, on host ${slot.host}`);
    return this.timed(timing, () =>
      call(proxyActivities<HostActivities>(onHost(slot, this.trial.limits, budget, summary)), slot.lease),
    );
  }

  private async timed<T>(name: string, call: () => Promise<T>): Promise<T> {
    const startedAt = Date.now();
    const { timings } = this.trial.findings;
    try {
      return await call();
    } catch (error) {
      const fault = faultOf(error, {
        name,
        host: this.slot?.host,
        graceMs: this.trial.limits.host_grace_ms,
        waitedMs: Date.now() - startedAt,
      });
      this.hostIsLost ||= fault.loss?.cause === 'host_lost';
      throw fault;
    } finally {
      timings[name] = Math.round(1000 * (timings[name] ?? 0) + Date.now() - startedAt) / 1000;
    }
  }
}
