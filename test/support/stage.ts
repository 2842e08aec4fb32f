/** A deployment whose trials can be parked at any step, so that one fault meets all steps at once. */
import Docker from 'dockerode';
import { randomUUID } from 'node:crypto';
import { mkdirSync, rmdirSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { messagesOf } from '../../core/trajectory';
import { BASE_IMAGE } from './base-image';
import { Deployment, type DeploymentOptions } from './deployment';
import { startPolicy, SUBMIT, type Answer, type PolicyCall } from './policy';
import { eventually } from './processes';
import type { Files } from './tasks';
import { processesWith } from './processes';
import { proxyDocker, type Proxy } from './proxy';

export type Point =
  | 'build'
  | 'create'
  | 'create-reply'
  | 'sampling'
  | 'command'
  | 'snapshot'
  | 'verify'
  | 'counterfactual'
  | 'cleanup';

const parkIf = (point: Point) =>
  `if [[ $PARK == ${point} ]]; then touch /tmp/parked; until [[ -e /tmp/go ]]; do sleep 0.2; done; fi`;

export const FIX = 'echo hello >hello.txt';

/** A command that ran twice would show in the third one's output. */
export const SCRIPT = [
  'echo first >>/tmp/ran',
  `echo second >>/tmp/ran; echo before; ${parkIf('command')}; echo after`,
  `${FIX}; cat /tmp/ran`,
  SUBMIT,
];

/**
 * A verifier that ran twice in one sandbox gives 0.
 * Beside the graded run, where it has the least CPU weight, it gives nothing. So a trial parks in its own slot, whatever else is idle.
 */
export const VERIFIER = `#!/bin/bash
grep -qsx '[12]' /sys/fs/cgroup/cpu.weight /sys/fs/cgroup/cpu/cpu.shares && exit
echo once >>/tmp/verified
${parkIf('verify')}
[[ -e hello.txt ]] || ${parkIf('counterfactual')}
[[ $(cat hello.txt /tmp/verified) == $'hello\\nonce' ]] && reward=1 || reward=0
echo "$reward" >/logs/verifier/reward.txt
`;

export const CREDIT = { utility: 'reward', control: false };

/** A task on the base image, which needs no build. `toml` continues its [environment] table. */
export const prebuilt = (toml = '', files: Files = {}): Files => ({
  'task.toml': `[environment]\ndocker_image = "${BASE_IMAGE}"\n${toml.includes('workdir') ? '' : 'workdir = "/app"\n'}${toml}\n`,
  'environment/Dockerfile': null,
  ...files,
});

type Script = Answer[] | ((call: PolicyCall) => Answer | Promise<Answer>);

export interface TrialOptions {
  script?: Script;
  files?: Files;
  request?: { policy?: object } & Record<string, unknown>;
}

export class Stage extends Deployment {
  policy: Awaited<ReturnType<typeof startPolicy>>;
  engine: Proxy;
  private readonly scripts = new Map<string, Script>();
  private readonly env: Record<string, string | undefined>;

  constructor(options: DeploymentOptions = {}) {
    const env = { ...options.env };
    super({ ...options, env });
    this.env = env;
  }

  /** Starts the policy and the engine's proxy, and no process. */
  async prepare() {
    // A trial's model is named after it.
    this.policy = await startPolicy((call) => {
      const script = this.scripts.get(call.body.model) ?? SCRIPT;
      return Array.isArray(script) ? (script[call.turn] ?? SUBMIT) : script(call);
    });
    this.engine = await proxyDocker();
    this.env.DOCKER_HOST = this.engine.address;
  }

  override async start() {
    await this.prepare();
    return super.start();
  }

  override async close() {
    await super.close();
    this.policy?.close();
    this.engine?.close();
  }

  calls(id: string) {
    return this.policy.calls.filter((call) => call.body.model === id);
  }

  /** The turns that the policy was asked for, in order. */
  turnsAsked(id: string) {
    return this.calls(id).map((call) => call.turn);
  }

  async messages(id: string) {
    return messagesOf((await this.trajectory(id)).entries);
  }

  /** Submits a trial with a task and a policy of its own. By default it plays SCRIPT, which scores 1. */
  async begin(id: string, { script = SCRIPT, files, request }: TrialOptions = {}) {
    this.scripts.set(id, script);
    this.addTask(id, { ...prebuilt(), 'tests/test.sh': VERIFIER, ...files });
    await this.submit(id, {
      task: id,
      agent: { command_timeout_sec: 600 },
      ...request,
      policy: { ...this.policy.spec, model: id, ...request?.policy },
    });
  }

  async play(id: string, options?: TrialOptions) {
    await this.begin(id, options);
    return this.result(id);
  }

  /** Begins a trial, and returns once it has stopped at `point`. The function that it returns lets it go on. */
  async park(id: string, point: Point, options: TrialOptions = {}): Promise<() => unknown> {
    const begin = (more: TrialOptions = {}) => this.begin(id, { ...more, ...options });
    const until = (probe: () => unknown) => eventually(`${id} to reach ${point}`, probe);
    const container = `-${id}-main`;

    if (point === 'build') {
      const step = `sleep 600; : ${this.hostId} ${id} ${randomUUID()}`;
      const dockerfile = `FROM ${BASE_IMAGE}\nRUN ${step}\n`;
      await begin({ files: { 'task.toml': '', 'environment/Dockerfile': dockerfile } });
      await until(() => this.builds(id).length > 0);
      return () => undefined;
    }
    if (point === 'sampling') {
      let release: () => void;
      const released = new Promise<void>((resolve) => (release = resolve));
      await begin({ script: ({ turn }) => (turn === 2 ? released.then(() => SCRIPT[2]) : SCRIPT[turn]) });
      await until(() => this.turnsAsked(id).includes(2));
      return release;
    }
    if (point === 'command' || point === 'verify' || point === 'counterfactual') {
      await begin({
        files: prebuilt(`env = { PARK = "${point}" }`),
        request: point === 'counterfactual' ? { credit: CREDIT } : {},
      });
      await this.parkedInside(id);
      return () => this.inside(id, 'touch /tmp/go');
    }

    const workdir = `/app-${id}`;
    const hold = this.engine.hold(
      (sent, before) => {
        if (point === 'cleanup') return sent.startsWith('DELETE ') && sent.includes(container);
        if (point !== 'snapshot') return sent.includes('/containers/create') && sent.includes(container);
        // The first snapshot that its runner is asked for after the command that submits.
        return before.includes(`${workdir}\0${SUBMIT}`) && sent.includes('snapshot');
      },
      { answer: point === 'create-reply' },
    );
    await begin({ files: prebuilt(`workdir = "${workdir}"`) });
    await until(() => hold.reached);
    return hold.release;
  }

  /** Runs a trial whose result cannot be stored, until that is being retried. The function that it returns mends the store. */
  async blockResult(id: string) {
    const release = await this.park(id, 'sampling');
    const obstacle = join(this.trialsDir, id, 'result.json');
    mkdirSync(obstacle, { recursive: true });
    release();
    await eventually(`${id} to retry its record`, async () => {
      const activity = await this.pendingActivity(id);
      return activity?.activityType.name === 'recordResult' && activity.attempt > 1;
    });
    return () => rmdirSync(obstacle);
  }

  parkedInside(id: string) {
    return eventually(`${id} to park in its sandbox`, async () => {
      // Each look costs the engine a process. It also fails while one container makes way for the next.
      await sleep(500);
      return (await this.inside(id, 'ls /tmp/parked').catch(() => '')).trim() === '/tmp/parked';
    });
  }

  /** Runs a command in the trial's container, behind trialflow's back, and returns its output. */
  async inside(id: string, command: string) {
    const [{ Id }] = await this.containers(id);
    return this.inContainer(Id, command);
  }

  async inContainer(containerId: string, command: string) {
    const exec = await new Docker()
      .getContainer(containerId)
      .exec({ Cmd: ['bash', '-c', command], AttachStdout: true, Tty: true });
    return text(await exec.start({ Tty: true }));
  }

  async removeContainer(id: string) {
    const [{ Id }] = await this.containers(id);
    await new Docker().getContainer(Id).remove({ force: true });
  }

  /** The processes of a build that is parked. BuildKit runs them in no container that the engine lists. */
  builds(id: string) {
    return processesWith(`: ${this.hostId} ${id} `);
  }

  async pendingActivity(id: string) {
    return (await this.temporal.workflow.getHandle(id).describe()).raw.pendingActivities[0];
  }

  /** Waits until `worker` runs the trial's current step. */
  takenOver(id: string, worker = this.worker) {
    const STARTED = 2;
    return eventually(`a worker to take over ${id}`, async () => {
      const activity = await this.pendingActivity(id);
      return activity?.state === STARTED && activity.lastWorkerIdentity.startsWith(`${worker.child.pid}@`);
    });
  }

  async cleared(id?: string) {
    await eventually(`the cleanup of ${id ?? 'every trial'}`, async () =>
      Object.values(await this.leftovers(id)).every((list) => list.length === 0),
    );
  }
}
