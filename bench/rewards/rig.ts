/** A deployment of its own, with a scripted policy and the levers for faults. */
import Docker from 'dockerode';
import { execFileSync } from 'node:child_process';
import { mkdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { folderOf, listFolders } from '../../activities/sandbox/folders';
import { Instance } from '../../activities/sandbox/overlay/instance';
import { isFinal, type TrialResult } from '../../core/result';
import { listDir, readText } from '../../system/files';
import { descendantsOf, isAlive, kill, killAll, type ProcessStamp } from '../../system/processes';
import { runProgram } from '../../system/programs';
import { Deployment } from '../../test/support/deployment';
import { startPolicy, SUBMIT, type Answer, type PolicyCall } from '../../test/support/policy';
import { proxyDocker, type Proxy } from '../../test/support/proxy';
import { AGENT_TIMEOUT_SEC, FAULTS, type Fault, type Levers } from './faults';
import { commandsOf, MODES, type Kind, type Mode, type Scenario } from './scenarios';
import { filesOf, STYLES, type StyleName } from './tasks';

const DISK_SIZE = '1500m';

function isSleeping(seconds: string): boolean {
  return listDir('/proc').some((pid) => {
    try {
      return /^\d/.test(pid) && readText(`/proc/${pid}/cmdline`) === `sleep\0${seconds}\0`;
    } catch {
      return false;
    }
  });
}

export class Rig implements Levers {
  readonly deployment: Deployment;
  /** How many faults met a running trial. */
  struck = 0;
  private readonly scripts = new Map<string, (call: PolicyCall) => Answer>();
  private readonly env: Record<string, string | undefined> = {
    TRIALFLOW_IMAGES_DIR: process.env.TRIALFLOW_IMAGES_DIR,
  };
  private readonly folders: string;
  private policy?: Awaited<ReturnType<typeof startPolicy>>;
  private engine?: Proxy;
  private isMounted = false;
  private outage?: Promise<void>;
  private naps = 0;

  constructor(
    private readonly sandbox: Kind,
    slots: number,
  ) {
    const tasks = Object.fromEntries(
      Object.keys(STYLES).map((style) => [style, filesOf(style as StyleName)]),
    );
    this.deployment = new Deployment({
      sandbox,
      tasks,
      env: this.env,
      flags: ['--max-concurrent', String(slots)],
    });
    this.folders = join(this.deployment.dataDir, sandbox, 'sandboxes');
  }

  async start(): Promise<void> {
    this.policy = await startPolicy((call) => this.scripts.get(call.body.model)(call));
    if (this.sandbox === 'docker') this.env.DOCKER_HOST = (this.engine = await proxyDocker()).address;
    else {
      // A small disk of its own, to fill.
      mkdirSync(this.folders, { recursive: true });
      execFileSync('mount', ['-t', 'tmpfs', '-o', `size=${DISK_SIZE}`, 'trialflow-audit', this.folders]);
      this.isMounted = true;
    }
    await this.deployment.start();
  }

  async close(): Promise<void> {
    await this.deployment.close();
    this.policy?.close();
    this.engine?.close();
    if (this.isMounted) execFileSync('umount', ['--lazy', this.folders]);
  }

  /** The results in the order of MODES. */
  play(scenario: Scenario): Promise<TrialResult[]> {
    return Promise.all(MODES.map((mode) => this.playIn(scenario, mode)));
  }

  async playIn(scenario: Scenario, { verify, credit }: Mode): Promise<TrialResult> {
    const id = `${scenario.name}-${verify}${credit ? '-credit' : ''}`;
    const fault: Fault = FAULTS[scenario.fault] ?? {};
    // Its length tells this trial's `sleep` from all others on the machine.
    const nap = `1.5${process.pid}${String(this.naps++).padStart(5, '0')}`;
    const lure = { command: [`sleep ${nap}`], verifier: [`echo ${nap} >nap`] }[fault.during] ?? [];
    const commands = [...lure, ...commandsOf(scenario)];
    const answers = [...(fault.answers ?? [])];
    this.scripts.set(
      id,
      ({ turn }) =>
        (fault.isFatal ? answers[Math.min(turn, answers.length - 1)] : answers.shift()) ??
        commands[turn] ??
        SUBMIT,
    );

    await this.deployment.submit(id, {
      task: scenario.style ?? 'plain',
      verify,
      credit: credit ? { utility: 'reward' } : undefined,
      agent: { max_turns: commands.length + 4 },
      limits: fault.strike ? { agent_timeout_sec: AGENT_TIMEOUT_SEC } : {},
      policy: { ...this.policy.spec, model: id, retry_sec: 2 },
    });
    let result: TrialResult | undefined;
    const striking = (async () => {
      while (fault.strike && !result && !isSleeping(nap)) await sleep(250);
      if (fault.answers || (fault.strike && !result)) this.struck++;
      if (!result) await fault.strike?.(this, id);
    })();
    while (!result) {
      const { body } = await this.deployment.http('GET', `/v1/trials/${id}?wait=30`);
      if (body.status && isFinal(body)) result = body;
    }
    await striking;
    this.scripts.delete(id);
    this.policy.calls.length = 0;
    return result;
  }

  async freeze(trialId: string, over: Promise<void>): Promise<void> {
    const [containers, processes] = [await this.containersOf(trialId), this.processesOf(trialId)];
    const signal = (name: NodeJS.Signals) => processes.filter(isAlive).forEach(({ pid }) => kill(pid, name));
    signal('SIGSTOP');
    await Promise.allSettled(containers.map((container) => container.pause()));
    await over;
    await Promise.allSettled(containers.map((container) => container.unpause()));
    signal('SIGCONT');
  }

  async remove(trialId: string): Promise<void> {
    await Promise.allSettled(
      (await this.containersOf(trialId)).map((container) => container.remove({ force: true })),
    );
    await killAll(this.processesOf(trialId, 1));
  }

  stallEngine(over: Promise<void>): Promise<void> {
    return this.oneOutage(() => this.engine.stall(over));
  }

  fillDisk(over: Promise<void>): Promise<void> {
    const filler = join(this.folders, '.filler');
    return this.oneOutage(async () => {
      // It ends with an error, when the disk is full.
      await runProgram(['dd', 'if=/dev/zero', `of=${filler}`, 'bs=1M']).catch(() => undefined);
      await over;
      rmSync(filler);
    });
  }

  private oneOutage(cause: () => Promise<void>): Promise<void> {
    return (this.outage ??= cause().finally(() => (this.outage = undefined)));
  }

  private async containersOf(trialId: string): Promise<Docker.Container[]> {
    return (await this.deployment.containers(trialId)).map(({ Id }) => new Docker().getContainer(Id));
  }

  private processesOf(trialId: string, depth?: number): ProcessStamp[] {
    return listFolders(this.folders, trialId).flatMap((ref) =>
      descendantsOf(new Instance(folderOf(this.folders, ref)).started?.supervisor, depth),
    );
  }
}
