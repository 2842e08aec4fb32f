import { join } from 'node:path';
import { HEARTBEAT_TIMEOUT_MS } from '../../core/deadlines';
import { isAlive } from '../../system/processes';
import type { DevServer } from '../../temporal/dev-server';
import { Deployment } from '../support/deployment';
import { within } from '../support/program';
import type { Injector } from './inject';
import type { Fault } from './plan';
import { SLOTS, type Sandbox, type Site } from './site';

/** Mostly short. About one in five outlasts the heartbeat timeout. */
const freezeMs = ({ roll }: Fault): number => 200 + 1.6 * HEARTBEAT_TIMEOUT_MS * roll ** 2;

async function freeze(
  fault: Fault,
  injector: Injector,
  send: (signal: NodeJS.Signals) => void,
): Promise<void> {
  injector.note(fault);
  send('SIGSTOP');
  await injector.pause(freezeMs(fault));
  send('SIGCONT');
}

/** One host's processes, with sandboxes in Docker. */
export class OnDocker implements Site {
  readonly stuckMs = 120_000;
  private readonly deployment: Deployment;

  /** `without` names a protection to switch off in the worker. */
  constructor(
    readonly policyUrl: string,
    without?: string,
  ) {
    const workerEnv = without && {
      NODE_OPTIONS: `--require ${JSON.stringify(join(__dirname, 'without.cjs'))}`,
      CHAOS_WITHOUT: without,
    };
    this.deployment = new Deployment({ slots: SLOTS, policyUrl, ...(workerEnv && { workerEnv }) });
  }

  get tasksDir(): string {
    return this.deployment.tasksDir;
  }

  get gatewayUrl(): string {
    return this.deployment.gatewayUrl;
  }

  get processes(): Site['processes'] {
    return this.deployment.processes;
  }

  start(): Promise<void> {
    return this.deployment.start();
  }

  sandboxes(trial?: string): Promise<Sandbox[]> {
    return this.deployment.containers(trial);
  }

  terminate(id: string): Promise<boolean> {
    return this.deployment.terminate(id);
  }

  async inject(fault: Fault, injector: Injector): Promise<void> {
    const { deployment } = this;
    switch (fault.kind) {
      case 'worker-kill':
        injector.note(fault, deployment.worker.name);
        await deployment.worker.stop('SIGKILL');
        deployment.worker = await deployment.startWorker();
        return;
      case 'gateway-kill':
        injector.note(fault, deployment.gateway.name);
        await deployment.gateway.stop('SIGKILL');
        deployment.gateway = await deployment.startGateway();
        return;
      case 'server-kill':
        await this.liveServer(injector);
        injector.note(fault);
        // The embedded server is restarted by whichever process notices first.
        return deployment.killServer();
      case 'worker-freeze':
        return freeze(fault, injector, (signal) => deployment.worker.signal(signal));
      case 'gateway-freeze':
        return freeze(fault, injector, (signal) => deployment.gateway.signal(signal));
      case 'server-freeze': {
        const server = (await this.liveServer(injector)).process;
        return freeze(fault, injector, (signal) => isAlive(server) && process.kill(server.pid, signal));
      }
      case 'worker-takeover':
        return this.takeOver(fault, injector);
      case 'trial-remove-sandbox':
        return injector.aim(fault, async ({ id }) => {
          const container = (await deployment.containers(id)).find(({ running }) => running);
          return container !== undefined && deployment.remove(container);
        });
      default:
        throw new Error('there is no such fault on Docker');
    }
  }

  async close(evidenceDir?: string): Promise<void> {
    try {
      await this.deployment.processes.close();
      if (evidenceDir !== undefined) this.deployment.saveEvidence(evidenceDir);
    } finally {
      await this.deployment.close();
    }
  }

  /** The first worker wakes once its steps have been given to a second. They run side by side, then the first is stopped. */
  private async takeOver(fault: Fault, injector: Injector): Promise<void> {
    const { deployment } = this;
    const first = deployment.worker;
    const frozenAt = Date.now();
    injector.note(fault, first.name);
    first.signal('SIGSTOP');
    [deployment.worker] = await Promise.all([deployment.startWorker(), injector.pause(HEARTBEAT_TIMEOUT_MS)]);
    await injector.pause(500 + 2000 * fault.roll);
    injector.takeovers.push({ worker: first.name, frozenAt, wokeAt: Date.now() });
    first.signal('SIGCONT');
    await injector.pause(3000);
    await first.stop('SIGTERM');
  }

  private async liveServer(injector: Injector): Promise<DevServer> {
    const { deployment } = this;
    await within(this.stuckMs, injector.signal, () => deployment.server !== undefined);
    if (!deployment.server) throw new Error('nobody restarted the Temporal server');
    return deployment.server;
  }
}
