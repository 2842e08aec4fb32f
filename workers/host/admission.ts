import type { ActivitySlotInfo, CustomSlotSupplier, SlotPermit } from '@temporalio/worker';
import { existsSync } from 'node:fs';
import { statfs } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import type { SandboxProvider } from '../../activities/sandbox/sandbox';
import type { Leases } from '../../activities/state/leases';
import { messageOf } from '../../core/errors';
import type { HostSettings } from './settings';

/** How often a full host looks for slots that another of its processes has freed. */
const RECHECK_MS = 250;
/** A poll that has brought no trial for this long has found the queue empty. */
const EMPTY_MS = 250;

/** While this file exists, no process of the host admits a trial. */
export const drainFile = (dataDir: string): string => join(dataDir, 'drained');

/** While this one exists too, its trials that have checkpoints move to other hosts. */
export const moveFile = (dataDir: string): string => join(dataDir, 'moving');

export async function freeDiskMb(path: string): Promise<number> {
  const { bavail, bsize } = await statfs(path);
  return Math.floor((bavail * bsize) / 2 ** 20);
}

/**
 * Lets a host poll the slot queue only while it can take a trial, which makes Temporal's queue the waiting line.
 * A permit covers one poll; the lease that the activity writes then holds the slot.
 */
export class Admission implements CustomSlotSupplier<ActivitySlotInfo> {
  readonly type = 'custom';
  /** Unlike the drain file, this ends with the process. */
  isLeaving = false;
  private trouble: string | undefined;
  private permits = 0;
  private stirredAt = 0;
  private wake = new AbortController();

  constructor(
    private readonly leases: Leases,
    private readonly provider: SandboxProvider,
    private readonly settings: HostSettings,
    private readonly log: Logger,
  ) {
    leases.events.on('freed', () => this.wake.abort());
  }

  /** Why the host takes no trials, other than being full. */
  get closedBecause(): string | undefined {
    if (this.isLeaving) return 'this worker stops once its trials have ended';
    return existsSync(drainFile(this.settings.dataDir))
      ? 'this host is drained ("trialflow drain --undo" ends that)'
      : this.trouble;
  }

  /** Whether it has a free slot that no trial is waiting for. */
  get isIdle(): boolean {
    return (
      this.closedBecause === undefined && this.permits > 0 && performance.now() - this.stirredAt > EMPTY_MS
    );
  }

  /** A host that cannot make sandboxes must leave trials to hosts that can. */
  async review(): Promise<void> {
    const reason = await this.obstacle().catch(messageOf);
    if (reason !== this.trouble)
      this.log.warn(reason === undefined ? 'Admitting trials again' : `Admitting no trials: ${reason}`);
    this.trouble = reason;
  }

  async reserveSlot(_context: unknown, abortSignal: AbortSignal): Promise<SlotPermit> {
    const { leases } = this;
    while (this.closedBecause !== undefined || leases.used + this.permits >= leases.capacity) {
      if (this.wake.signal.aborted) this.wake = new AbortController();
      await sleep(RECHECK_MS, undefined, { signal: this.wake.signal }).catch(() => undefined);
      await sleep(0, undefined, { signal: abortSignal });
    }
    this.permits++;
    this.stirredAt = performance.now();
    return {};
  }

  tryReserveSlot(): null {
    return null;
  }

  markSlotUsed(): void {
    // The activity's lease holds the slot from here.
    this.stirredAt = performance.now();
  }

  releaseSlot(): void {
    this.permits--;
    this.wake.abort();
  }

  private async obstacle(): Promise<string | undefined> {
    const { dataDir, minFreeDiskMb } = this.settings;
    await this.provider.check();
    for (const path of [dataDir, (await this.provider.storagePath()) ?? dataDir])
      if ((await freeDiskMb(path)) < minFreeDiskMb)
        return `the disk of ${path} has under ${minFreeDiskMb} MB free (--min-free-disk-mb)`;
    return undefined;
  }
}
