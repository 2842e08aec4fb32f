import { setTimeout as sleep } from 'node:timers/promises';
import { isAlive } from '../../system/processes';
import { untilAborted } from '../../system/shared-work';
import { HEARTBEAT_TIMEOUT_MS } from '../../core/deadlines';
import { messageOf } from '../../core/errors';
import { isFinal } from '../../core/result';
import type { DevServer } from '../../temporal/dev-server';
import type { Api } from '../support/api';
import type { Deployment } from '../support/deployment';
import { within } from '../support/program';
import type { Load, Observed } from './load';
import { targetOf, type Fault, type Kind } from './plan';
import type { Policy } from './policy';

/** A fault that finds nothing to hit for this long means that the deployment is stuck. */
const STUCK_MS = 120_000;

/** A worker was frozen, and woke to find a second one on its data directory. */
export interface Takeover {
  worker: string;
  frozenAt: number;
  wokeAt: number;
}

/** Mostly short. About one in five outlasts the heartbeat timeout. */
const freezeMs = ({ roll }: Fault): number => 200 + 1.6 * HEARTBEAT_TIMEOUT_MS * roll ** 2;

export class Injector {
  /** Only faults that hit something. */
  readonly landed: { kind: Kind; at: number; on?: string }[] = [];
  readonly takeovers: Takeover[] = [];

  constructor(
    private readonly parts: { deployment: Deployment; api: Api; load: Load; policy: Policy },
    private readonly signal: AbortSignal,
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
        const timer = setTimeout(() => limit.abort(new Error('nothing happened in time')), STUCK_MS);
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
    const { deployment, policy } = this.parts;
    switch (fault.kind) {
      case 'worker-kill':
        this.note(fault, deployment.worker.name);
        await deployment.worker.stop('SIGKILL');
        deployment.worker = await deployment.startWorker();
        return;
      case 'gateway-kill':
        this.note(fault, deployment.gateway.name);
        await deployment.gateway.stop('SIGKILL');
        deployment.gateway = await deployment.startGateway();
        return;
      case 'server-kill':
        await this.liveServer();
        this.note(fault);
        // The embedded server is restarted by whichever process notices first.
        return deployment.killServer();
      case 'worker-freeze':
        return this.freeze(fault, (signal) => deployment.worker.signal(signal));
      case 'gateway-freeze':
        return this.freeze(fault, (signal) => deployment.gateway.signal(signal));
      case 'server-freeze': {
        const server = (await this.liveServer()).process;
        return this.freeze(fault, (signal) => isAlive(server) && process.kill(server.pid, signal));
      }
      case 'worker-takeover':
        return this.takeOver(fault);
      case 'trial-cancel':
        return this.aim(fault, (trial) => this.cancel(trial));
      case 'trial-terminate':
        return this.aim(fault, ({ id }) => this.terminate(id));
      case 'trial-remove-sandbox':
        return this.aim(fault, async ({ id }) => {
          const container = (await deployment.containers(id)).find(({ running }) => running);
          return container !== undefined && deployment.remove(container);
        });
      default:
        await untilAborted(policy.inject(fault), this.signal);
        this.note(fault);
    }
  }

  private async freeze(fault: Fault, send: (signal: NodeJS.Signals) => void): Promise<void> {
    this.note(fault);
    send('SIGSTOP');
    await this.pause(freezeMs(fault));
    send('SIGCONT');
  }

  /** The first worker wakes once its steps have been given to a second. They run side by side, then the first is stopped. */
  private async takeOver(fault: Fault): Promise<void> {
    const { deployment } = this.parts;
    const first = deployment.worker;
    const frozenAt = Date.now();
    this.note(fault, first.name);
    first.signal('SIGSTOP');
    [deployment.worker] = await Promise.all([deployment.startWorker(), this.pause(HEARTBEAT_TIMEOUT_MS)]);
    await this.pause(500 + 2000 * fault.roll);
    this.takeovers.push({ worker: first.name, frozenAt, wokeAt: Date.now() });
    first.signal('SIGCONT');
    await this.pause(3000);
    await first.stop('SIGTERM');
  }

  /** Tries trials in flight until `hit` says that it was in time for one. */
  private async aim(fault: Fault, hit: (trial: Observed) => Promise<boolean>): Promise<void> {
    for (let tries = 0; ; tries++) {
      const candidates = this.parts.load.inFlight.filter((trial) => trial.accepted && !trial.hit);
      const trial = candidates[(Math.floor(fault.roll * candidates.length) + tries) % candidates.length];
      if (trial) {
        trial.hit = fault.kind;
        if (await hit(trial)) return this.note(fault, trial.id);
        // A cancel may have reached a trial that was final by the time of its answer.
        if (fault.kind === 'trial-remove-sandbox') trial.hit = undefined;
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
      const terminated = await this.parts.deployment.terminate(id).catch(() => undefined);
      if (terminated !== undefined) return terminated;
    }
  }

  private async liveServer(): Promise<DevServer> {
    const { deployment } = this.parts;
    await within(STUCK_MS, this.signal, () => deployment.server !== undefined);
    if (!deployment.server) throw new Error('nobody restarted the Temporal server');
    return deployment.server;
  }

  private note({ kind }: Fault, on?: string): void {
    this.landed.push({ kind, at: Date.now(), on });
  }

  private pause(ms: number): Promise<void> {
    return sleep(Math.max(ms, 0), undefined, { signal: this.signal });
  }
}
