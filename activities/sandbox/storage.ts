/** No back end can give a sandbox a quota on every file system, so storage is measured from outside. */
import { setTimeout as sleep } from 'node:timers/promises';
import { untilAborted } from '../../system/shared-work';
import { SandboxBrokenError, type Sandbox } from './sandbox';

export const LOOK_MS = 250;
const MB = 2 ** 20;
/** Measuring walks every file that the sandbox wrote, so it gets a `share` of the time. More, while the host's disk fills. */
const PACE = { calm: { leastMs: 2000, share: 0.02 }, filling: { leastMs: 0, share: 0.5 } };
/** The host's disk changes by less than this all the time. */
const NOISE_BYTES = 64 * MB;
/** A snapshot that is being given up adds less than this before it ends. */
const SHEDDING_MB = 1024;

export interface Allowance {
  /** What does not count against it. */
  bytes: number;
  mb: number;
  /** Ends "it wrote 80 MB, past …". */
  name: string;
  /** Tried once it is passed, before it is measured again. */
  shed?: (() => Promise<void>) | undefined;
}

export class StorageGauge {
  private last: { at: number; tookMs: number; hostFree: number; leftBytes: number };

  constructor(
    private readonly sandbox: Sandbox,
    private readonly allowance: Allowance,
  ) {
    // What it holds already is not known yet.
    this.last = { at: Date.now(), tookMs: 0, hostFree: sandbox.hostFreeBytes(), leftBytes: 0 };
  }

  /** Cheap unless a measurement is due. Throws a SandboxBrokenError once the allowance is passed. */
  async check(): Promise<void> {
    const { sandbox, last } = this;
    const { mb, name, shed } = this.allowance;
    const [startedAt, hostFree] = [Date.now(), sandbox.hostFreeBytes()];
    const mayBeOver = last.hostFree - hostFree > Math.max(last.leftBytes, NOISE_BYTES);
    const { leastMs, share } = mayBeOver ? PACE.filling : PACE.calm;
    if (startedAt - last.at < Math.max(leastMs, last.tookMs / share)) return;

    let usedMb = await this.measureMb();
    if (usedMb > mb && shed) usedMb = await this.measureAfter(shed(), usedMb + SHEDDING_MB);
    if (usedMb > mb)
      throw new SandboxBrokenError(`it wrote ${Math.ceil(usedMb)} MB, past ${name}`, false, 'storage');
    this.last = { at: Date.now(), tookMs: Date.now() - startedAt, hostFree, leftBytes: (mb - usedMb) * MB };
  }

  private async measureMb(): Promise<number> {
    return (((await this.sandbox.diskUsage()) ?? 0) - this.allowance.bytes) / MB;
  }

  /** A flood, which passes `mostMb`, must not go on for as long as the shedding takes. */
  private async measureAfter(shedding: Promise<void>, mostMb: number): Promise<number> {
    const shed = shedding.then(() => true);
    for (;;) {
      const isShed = await Promise.race([shed, sleep(LOOK_MS, false)]);
      const usedMb = await this.measureMb();
      if (isShed || usedMb > mostMb) return usedMb;
    }
  }
}

/**
 * Waits for `work`, during which the sandbox may add its `storageMb` and `spareMb` to what it holds. Past that, the signal that
 * `work` was given aborts with a SandboxBrokenError. Whatever writes goes on, until the sandbox is destroyed.
 */
export async function withinStorage<T>(
  sandbox: Sandbox,
  { storageMb, spareMb, during }: { storageMb: number | undefined; spareMb: number; during: string },
  signal: AbortSignal,
  work: (signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const bytes = storageMb ? await untilAborted(sandbox.diskUsage(), signal) : undefined;
  if (!storageMb || bytes === undefined) return work(signal);
  const gauge = new StorageGauge(sandbox, {
    bytes,
    mb: storageMb + spareMb,
    name: `the task's storage limit of ${storageMb} MB and ${spareMb} MB to spare, ${during}`,
    // A log that is about to be cut is no flood.
    shed: () => sleep(LOOK_MS),
  });
  const over = new AbortController();
  void (async (): Promise<void> => {
    while (await sleep(LOOK_MS, true, { signal: over.signal }).catch(() => false))
      // An engine that does not answer says nothing about the sandbox.
      await gauge.check().catch((error: unknown) => isOverStorage(error) && over.abort(error));
  })();
  try {
    return await work(AbortSignal.any([signal, over.signal]));
  } catch (error) {
    throw over.signal.aborted && !signal.aborted ? over.signal.reason : error;
  } finally {
    over.abort();
  }
}

export const isOverStorage = (error: unknown): error is SandboxBrokenError =>
  error instanceof SandboxBrokenError && error.ownLimit === 'storage';
