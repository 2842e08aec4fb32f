import { rmSync } from 'node:fs';
import { Leases } from '../../../activities/state/leases';
import { HEARTBEAT_TIMEOUT_MS } from '../../../core/deadlines';
import type { DataDir } from '../../../system/data-dir';
import type { Container } from '../../support/deployment';
import type { Service } from '../../support/processes';
import { DockerSite } from '../docker-site';
import type { Injector } from '../inject';
import { targetOf, type Fault } from '../plan';
import { SLOTS, type Sandbox, type Site } from '../site';
import { witness } from './witness';

const HOSTS = 3;
const GRACE_SEC = 4;
const POLL_MS = 200;

/** Past the grace period, by up to 4 s, so that some hosts return in the middle of their trials' moves. */
const absenceMs = ({ roll }: Fault): number => HEARTBEAT_TIMEOUT_MS + 1000 * GRACE_SEC + 500 + 3500 * roll;

interface Host {
  data: DataDir;
  worker: Service;
  /** A fault is under way on it. */
  isTaken?: boolean;
}

const trialsOn = ({ data }: Host): string[] => [...new Leases(data.path).trialIds()];

/** Several hosts that share a store, a Temporal server and one Docker engine, on which each has only its own containers. */
export class OnHosts extends DockerSite implements Site {
  private hosts: Host[] = [];
  /** "HOST/TRIAL" for each trial that a host held when it was lost. Those sandboxes are its reaper's to remove. */
  private readonly stranded = new Set<string>();

  constructor(policyUrl: string, tokenizersDir: string) {
    const serverFlags = ['--host-grace', String(GRACE_SEC), '--tokenizers-dir', tokenizersDir];
    super({ slots: SLOTS / HOSTS, policyUrl, serverFlags });
  }

  override async start(): Promise<void> {
    await this.startExternalServer();
    this.hosts = await Promise.all(Array.from({ length: HOSTS }, () => this.newHost()));
    this.gateway = await this.startGateway();
  }

  /** A machine that has gone for good has taken its containers with it. */
  async sandboxes(trial?: string): Promise<Sandbox[]> {
    return (await this.containers(trial))
      .filter(({ host }) => this.hosts.some(({ data }) => data.hostId === host))
      .map((container) => ({
        ...container,
        isGoing: this.stranded.has(`${container.host}/${container.trial}`),
      }));
  }

  async inject(fault: Fault, injector: Injector): Promise<void> {
    switch (targetOf(fault.kind)) {
      case 'sandbox':
        return this.takeSandbox(fault, injector);
      case 'gateway':
        return this.killGateway(fault, injector);
      case 'server':
        injector.note(fault);
        // With so short a grace period, an outage can pass for the loss of every host.
        (await witness(this, injector, []))(
          fault,
          this.hosts.flatMap((host) => this.strand(host)),
        );
        await this.killServer();
        return this.startExternalServer();
      default: {
        const host = await this.busyHost(fault, injector);
        await this.takeHost(host, fault, injector);
        host.isTaken = false;
      }
    }
  }

  private async newHost(): Promise<Host> {
    const data = this.addHost();
    return { data, worker: await this.startWorker(data) };
  }

  /** A running container on a host that has no fault, and that host. */
  private async choose({ roll }: Fault, injector: Injector): Promise<{ container: Container; host: Host }> {
    for (; ; await injector.pause(POLL_MS)) {
      const found = (await this.containers()).flatMap((container) => {
        const host = this.hosts.find(({ data }) => data.hostId === container.host);
        const isLive = container.running && !this.stranded.has(`${container.host}/${container.trial}`);
        return isLive && host && !host.isTaken ? { container, host } : [];
      });
      const chosen = found[Math.floor(roll * found.length)];
      if (chosen) return chosen;
    }
  }

  /** Leaves at least one host alone. */
  private async busyHost(fault: Fault, injector: Injector): Promise<Host> {
    for (; ; await injector.pause(POLL_MS)) {
      const { host } = await this.choose(fault, injector);
      if (host.isTaken || this.hosts.filter(({ isTaken }) => !isTaken).length < 2) continue;
      host.isTaken = true;
      return host;
    }
  }

  private async takeSandbox(fault: Fault, injector: Injector): Promise<void> {
    for (; ; await injector.pause(POLL_MS)) {
      const { container } = await this.choose(fault, injector);
      const note = await witness(this, injector, [container]);
      const at = Date.now();
      if (!(await (fault.kind === 'sandbox-kill' ? this.kill(container) : this.remove(container)))) continue;
      if (note(fault, [container.trial], at).length > 0) return injector.note(fault, container.trial);
    }
  }

  private async takeHost(host: Host, fault: Fault, injector: Injector): Promise<void> {
    const { data, worker } = host;
    const containers = async (): Promise<Container[]> =>
      (await this.containers()).filter((container) => container.host === data.hostId);
    const note = await witness(this, injector, await containers());
    injector.note(fault, `${data.hostId} ${worker.name}`);

    if (fault.kind === 'drain-move') {
      const [at, held] = [Date.now(), new Set<string>()];
      const look = (): void => {
        const added = trialsOn(host).filter((trial) => !held.has(trial));
        for (const { trial } of note(fault, added, at)) held.add(trial);
      };
      // It also moves a trial that it admits while the command starts.
      const timer = setInterval(look, POLL_MS);
      await this.drain(['--move'], data).finally(() => clearInterval(timer));
      return this.drain(['--undo'], data);
    }

    worker.signal('SIGSTOP');
    const hits = note(fault, this.strand(host));
    if (fault.kind === 'host-freeze') {
      await injector.pause(absenceMs(fault));
      for (const hit of hits) hit.woke = { worker: worker.name, at: Date.now() };
      return worker.signal('SIGCONT');
    }
    await worker.stop('SIGKILL');
    if (fault.kind === 'host-reboot') await Promise.all((await containers()).map((each) => this.kill(each)));
    if (fault.kind === 'host-wipe') {
      await Promise.all((await containers()).map((each) => this.remove(each)));
      rmSync(data.path, { recursive: true });
    }
    if (fault.kind === 'host-wipe' || fault.kind === 'host-vanish') {
      this.hosts = this.hosts.filter((other) => other !== host);
      const replacement = await this.newHost();
      return void this.hosts.push(replacement);
    }
    // About half of the reboots are over within the grace period.
    if (fault.kind !== 'worker-kill')
      await injector.pause(absenceMs(fault) * (fault.kind === 'host-reboot' ? fault.roll : 1));
    host.worker = await this.startWorker(data);
  }

  private strand(host: Host): string[] {
    const trials = trialsOn(host);
    for (const trial of trials) this.stranded.add(`${host.data.hostId}/${trial}`);
    return trials;
  }

  /** False if it had stopped. */
  private kill({ id }: Container): Promise<boolean> {
    return this.docker
      .getContainer(id)
      .kill()
      .then(
        () => true,
        () => false,
      );
  }
}
