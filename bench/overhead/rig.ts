/** trialflow and its peers, on the same images and policy. */
import { execFile } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import type { GroupResult } from '../../core/group';
import type { TrialResult } from '../../core/result';
import { BASE_IMAGE } from '../../test/support/base-image';
import { writeFiles } from '../../test/support/tasks';
import { Api } from '../support/api';
import { Deployment } from '../support/deployment';
import { Policy, type Script } from './policy';

export const exec = promisify(execFile);

export interface RigOptions {
  slots: number;
  workerFlags?: string[];
  workerEnv?: Record<string, string>;
  /** Gives it a Temporal server that more hosts can join. */
  isShared?: boolean;
  signal: AbortSignal;
}

/** A repository of `files` Python-sized files, in folders of 20. */
const dockerfile = (files: number): string => `FROM ${BASE_IMAGE}
WORKDIR /app
RUN git init -q && for n in $(seq ${files}); do [ -d d$((n / 20)) ] || mkdir d$((n / 20)); printf '%8000s\\n' $n >d$((n / 20))/f$n.py; done \\
  && git add -A && git -c user.name=b -c user.email=b@example.com commit -q --allow-empty -m start
`;

export class Rig {
  readonly policy = new Policy();
  deployment!: Deployment;
  api!: Api;
  private readonly images: string[] = [];

  private constructor(readonly signal: AbortSignal) {}

  /** Gives `use` a deployment of its own, so that no measure inherits another's state. */
  static async with<T>(
    { signal, isShared, ...options }: RigOptions,
    use: (rig: Rig) => Promise<T>,
  ): Promise<T> {
    const rig = new Rig(signal);
    await rig.policy.start();
    rig.deployment = new Deployment({ ...options, policyUrl: rig.policy.url });
    rig.api = new Api(rig.deployment, signal);
    try {
      if (isShared) await rig.deployment.startExternalServer();
      await rig.deployment.start();
      return await use(rig);
    } finally {
      rig.policy.close();
      await rig.deployment.close();
      if (rig.images.length > 0) await exec('docker', ['rmi', '--force', ...rig.images]);
    }
  }

  /** Writes a task for an image that exists, and returns its name. Its solution scores 1. */
  writeTask(image: string, name: string, environment = ''): string {
    writeFiles(join(this.deployment.tasksDir, name), {
      'task.toml': `version = "1.0"\n[environment]\ndocker_image = "${image}"\n${environment}`,
      'instruction.md': 'Work.\n',
      'solution/solve.sh': '#!/bin/bash\ntouch /tmp/solved\n',
      'tests/test.sh':
        '#!/bin/bash\nls /tmp | grep -c solved >${TRIALFLOW_LOGS_DIR:-/logs}/verifier/reward.txt\n',
    });
    return name;
  }

  /** Builds an image, and writes a task of the same name. `more` continues its Dockerfile. */
  async addTask(files: number, more = ''): Promise<string> {
    const name = `trialflow-bench-${randomUUID()}`;
    const dir = writeFiles(join(this.deployment.tasksDir, this.writeTask(name, name)), {
      'environment/Dockerfile': dockerfile(files) + more,
    });
    await exec('docker', ['build', '--quiet', '--tag', name, join(dir, 'environment')], {
      signal: this.signal,
    });
    this.images.push(name);
    return name;
  }

  async submit(request: object): Promise<string> {
    const id = randomUUID();
    await this.api.submit(id, request);
    return id;
  }

  /** Throws unless the trial is scored. */
  async run(request: object): Promise<TrialResult> {
    const result = await this.api.result(await this.submit(request));
    if (result.status !== 'scored')
      throw new Error(`A trial was not scored: ${JSON.stringify(result.error)}`);
    return result;
  }

  /** Throws unless every member is scored. */
  async runGroup(request: object): Promise<GroupResult> {
    const id = randomUUID();
    await this.api.submitGroup(id, request);
    const group = await this.api.groupResult(id);
    if (group.members.some(({ status }) => status !== 'scored'))
      throw new Error(`A group was not scored: ${JSON.stringify(group.members)}`);
    return group;
  }

  requestFor(task: string, baseUrl: string, more: object = {}): object {
    return { task, agent: { max_turns: 10_000 }, policy: { base_url: baseUrl, model: 'scripted' }, ...more };
  }

  /** Runs `count` trials at once. Returns when each called the policy, and the wall time. */
  ours(task: string, count: number, script: Script, more?: object): Promise<Played> {
    return this.play(count, script, (urls) =>
      timed(() => Promise.all(urls.map((url) => this.run(this.requestFor(task, url, more))))),
    );
  }

  /** The same through mini-swe-agent, which `python` can import. Its own clock leaves out its start. */
  mini(python: string, image: string, count: number, script: Script, kind = 'plain'): Promise<Played> {
    return this.play(count, script, async (urls) => {
      const args = [join(__dirname, 'mini_peer.py'), image, kind, ...urls];
      const { stdout } = await exec(python, args, { maxBuffer: 2 ** 26 });
      return Number(stdout.trim().split('\n').at(-1));
    });
  }

  workerMemoryMb(): number {
    const status = readFileSync(`/proc/${this.deployment.worker.pid}/status`, 'utf8');
    return Number(/VmRSS:\s*(\d+)/.exec(status)?.[1]) / 1024;
  }

  private async play(
    count: number,
    script: Script,
    run: (urls: string[]) => Promise<number>,
  ): Promise<Played> {
    const urls = Array.from({ length: count }, () => this.policy.add(script));
    const seconds = await run(urls);
    const calls = urls.map((url) => this.policy.callsTo(url));
    if (calls.some(({ length }) => length !== script.turns))
      throw new Error('A trial did not play its script');
    return { calls, seconds };
  }
}

export interface Played {
  calls: number[][];
  seconds: number;
}

/** In seconds. */
export async function timed(work: () => Promise<unknown>): Promise<number> {
  const startedAt = performance.now();
  await work();
  return (performance.now() - startedAt) / 1000;
}
