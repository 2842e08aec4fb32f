import { setTimeout as sleep } from 'node:timers/promises';
import { untilAborted } from '../../system/shared-work';
import { messageOf } from '../../core/errors';
import { isFinal } from '../../core/result';
import type { Api } from '../support/api';
import type { Load, Observed } from './load';
import { takesSandbox, targetOf, type Fault, type Kind } from './plan';
import type { Site } from './site';
import type { Endpoint } from './workload';

/** A worker was frozen, and woke to find a second one on its data directory. */
export interface Takeover {
  worker: string;
  frozenAt: number;
  wokeAt: number;
}

/** A fault met a trial that has checkpoints. A trial may have many. */
export interface Hit {
  trial: string;
  kind: Kind;
  at: number;
  /** The last exact checkpoint that the gateway had listed by then. */
  storedTurn?: number;
  /** A verifier had left its mark in one of the trial's containers. */
  wasVerifying?: boolean;
  /** The worker that was frozen, and when it went on. */
  woke?: { worker: string; at: number };
}

export class Injector {
  /** Only faults that hit something. */
  readonly landed: { kind: Kind; at: number; on?: string }[] = [];
  readonly takeovers: Takeover[] = [];
  readonly hits: Hit[] = [];

  constructor(
    readonly parts: { site: Site; api: Api; load: Pick<Load, 'trials' | 'inFlight'>; policy: Endpoint },
    readonly signal: AbortSignal,
  ) {}

  /** Leaves every process running. Returns why it gave up on a target, for each that it did. */
  async run(plan: Fault[]): Promise<string[]> {
    const startedAt = Date.now();
    const stuck: string[] = [];
    const lane = async (target: string): Promise<void> => {
      let restedAt = 0;
      for (const fault of plan.filter(({ kind }) => targetOf(kind) === target)) {
        await this.pause(Math.max(startedAt + fault.atMs, restedAt) - Date.now());
        if (stuck.length > 0) return;
        const limit = new AbortController();
        const timer = setTimeout(
          () => limit.abort(new Error('nothing happened in time')),
          this.parts.site.stuckMs,
        );
        await untilAborted(this.inject(fault), limit.signal)
          .catch((error: unknown) => stuck.push(`${fault.kind}: ${messageOf(error)}`))
          .finally(() => clearTimeout(timer));
        restedAt = Date.now() + fault.restMs;
      }
    };
    await Promise.all([...new Set(plan.map(({ kind }) => targetOf(kind)))].map(lane));
    return stuck;
  }

  private async inject(fault: Fault): Promise<void> {
    const { site, policy } = this.parts;
    if (fault.kind === 'trial-cancel') return this.aim(fault, (trial) => this.cancel(trial));
    if (fault.kind === 'trial-terminate') return this.aim(fault, ({ id }) => this.terminate(id));
    if (targetOf(fault.kind) !== 'policy') return site.inject(fault, this);
    await untilAborted(policy.inject(fault), this.signal);
    this.note(fault);
  }

  /** Notes that these trials had a sandbox on a node when it was killed. */
  condemn(ids: string[]): void {
    for (const trial of this.parts.load.trials) if (ids.includes(trial.id)) trial.onKilledNode = true;
  }

  /** Tries trials in flight until `hit` says that it was in time for one. */
  async aim(fault: Fault, hit: (trial: Observed) => Promise<boolean>): Promise<void> {
    for (let tries = 0; ; tries++) {
      const candidates = this.parts.load.inFlight.filter((trial) => trial.accepted && !trial.hit);
      const trial = candidates[(Math.floor(fault.roll * candidates.length) + tries) % candidates.length];
      if (trial) {
        trial.hit = fault.kind;
        if (await hit(trial)) return this.note(fault, trial.id);
        // A cancel may have reached a trial that was final by the time of its answer.
        if (takesSandbox(fault.kind)) trial.hit = undefined;
      }
      await this.pause(100);
    }
  }

  private async cancel(trial: Observed): Promise<boolean> {
    const answer = await this.parts.api.cancel(trial.id);
    if (isFinal(answer)) return answer.status === 'aborted';
    trial.mustAbort = answer.step === 'create' || answer.step === 'agent';
    return true;
  }

  private async terminate(id: string): Promise<boolean> {
    for (; ; await this.pause(200)) {
      const terminated = await this.parts.site.terminate(id).catch(() => undefined);
      if (terminated !== undefined) return terminated;
    }
  }

  note({ kind }: Fault, on?: string): void {
    this.landed.push({ kind, at: Date.now(), on });
  }

  pause(ms: number): Promise<void> {
    return sleep(Math.max(ms, 0), undefined, { signal: this.signal });
  }
}
