import { join } from 'node:path';
import { HEARTBEAT_TIMEOUT_MS } from '../../core/deadlines';
import { isAlive } from '../../system/processes';
import type { DevServer } from '../../temporal/dev-server';
import { within } from '../support/program';
import { DockerSite } from './docker-site';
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
export class OnDocker extends DockerSite implements Site {
  /** `without` names a protection to switch off in the worker. */
  constructor(policyUrl: string, without?: string) {
    const workerEnv = without && {
      NODE_OPTIONS: `--require ${JSON.stringify(join(__dirname, 'without.cjs'))}`,
      CHAOS_WITHOUT: without,
    };
    super({ slots: SLOTS, policyUrl, ...(workerEnv && { workerEnv }) });
  }

  sandboxes(trial?: string): Promise<Sandbox[]> {
    return this.containers(trial);
  }

  async inject(fault: Fault, injector: Injector): Promise<void> {
    switch (fault.kind) {
      case 'worker-kill':
        injector.note(fault, this.worker.name);
        await this.worker.stop('SIGKILL');
        this.worker = await this.startWorker();
        return;
      case 'gateway-kill':
        return this.killGateway(fault, injector);
      case 'server-kill':
        await this.liveServer(injector);
        injector.note(fault);
        // The embedded server is restarted by whichever process notices first.
        return this.killServer();
      case 'worker-freeze':
        return freeze(fault, injector, (signal) => this.worker.signal(signal));
      case 'gateway-freeze':
        return freeze(fault, injector, (signal) => this.gateway.signal(signal));
      case 'server-freeze': {
        const server = (await this.liveServer(injector)).process;
        return freeze(fault, injector, (signal) => isAlive(server) && process.kill(server.pid, signal));
      }
      case 'worker-takeover':
        return this.takeOver(fault, injector);
      case 'trial-remove-sandbox':
        return injector.aim(fault, async ({ id }) => {
          const container = (await this.containers(id)).find(({ running }) => running);
          return container !== undefined && this.remove(container);
        });
      default:
        throw new Error('there is no such fault on Docker');
    }
  }

  /** The first worker wakes once its steps have been given to a second. They run side by side, then the first is stopped. */
  private async takeOver(fault: Fault, injector: Injector): Promise<void> {
    const first = this.worker;
    const frozenAt = Date.now();
    injector.note(fault, first.name);
    first.signal('SIGSTOP');
    [this.worker] = await Promise.all([this.startWorker(), injector.pause(HEARTBEAT_TIMEOUT_MS)]);
    await injector.pause(500 + 2000 * fault.roll);
    injector.takeovers.push({ worker: first.name, frozenAt, wokeAt: Date.now() });
    first.signal('SIGCONT');
    await injector.pause(3000);
    await first.stop('SIGTERM');
  }

  private async liveServer(injector: Injector): Promise<DevServer> {
    await within(this.stuckMs, injector.signal, () => this.server !== undefined);
    if (!this.server) throw new Error('nobody restarted the Temporal server');
    return this.server;
  }
}
