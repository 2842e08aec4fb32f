import { randomUUID } from 'node:crypto';
import { mkdtemp, rm } from 'node:fs/promises';
import { hostname, machine, release, tmpdir, type, version } from 'node:os';
import { join, resolve } from 'node:path';
import { z } from 'zod';
import { MAX_SECONDS } from '../../../core/deadlines';
import { parseInput } from '../../../core/parse';
import { RunnerSandbox } from '../runner-sandbox';
import { localChannel } from './channel';

const timeoutSchema = z.number().positive().max(MAX_SECONDS);

const configSchema = z.strictObject({
  cwd: z.string().default(''),
  /** Laid over this process's environment. */
  env: z.record(z.string(), z.string()).default({}),
  /** Seconds. */
  timeout: timeoutSchema.default(30),
});

export type LocalEnvironmentConfig = z.input<typeof configSchema>;

export class CommandTimeoutError extends Error {
  override name = 'CommandTimeoutError';

  constructor(
    readonly command: string,
    /** Seconds. */
    readonly timeout: number,
    /** What the command had printed when it was killed. */
    readonly output: string,
  ) {
    super(`The command was killed after ${timeout} s`);
  }
}

/** Runs bash commands on this machine, as mini-swe-agent's class of the same name does. It isolates nothing. */
export class LocalEnvironment {
  readonly config: z.output<typeof configSchema>;

  constructor(config: LocalEnvironmentConfig = {}) {
    this.config = parseInput(configSchema, config, 'Invalid LocalEnvironment config');
  }

  /** Runs a command in a fresh shell, with standard error merged. Throws CommandTimeoutError after killing its process tree. */
  async execute(
    command: string,
    options: { cwd?: string; timeout?: number } = {},
  ): Promise<{ output: string; returncode: number }> {
    const timeout = parseInput(timeoutSchema, options.timeout ?? this.config.timeout, 'Invalid timeout');
    const workdir = resolve([options.cwd, this.config.cwd].find(Boolean) ?? '.');
    const dir = await mkdtemp(join(tmpdir(), 'trialflow-'));
    const sandbox = new RunnerSandbox({
      paths: { workdir, tests: dir, solution: dir, logs: join(dir, 'logs'), state: join(dir, 'state') },
      admin: undefined,
      ownCgroup: false,
      outside: { disks: [] },
      connect: () => localChannel(process.env),
      diagnose: () => Promise.resolve(),
      upload: () => Promise.reject(new Error('A LocalEnvironment shares the files of this machine')),
      diskUsage: () => Promise.resolve(undefined),
    });
    try {
      await sandbox.prepare();
      const result = await sandbox.run({
        id: randomUUID(),
        script: command,
        env: this.config.env,
        timeoutMs: timeout * 1000,
      });
      if (result.timedOut) throw new CommandTimeoutError(command, timeout, result.output);
      return { output: result.output, returncode: result.returncode };
    } finally {
      sandbox.disconnect();
      await rm(dir, { recursive: true, force: true, maxRetries: 3 });
    }
  }

  /** Values for prompt templates: the config, then uname's fields, then the environment, then `extra`. */
  getTemplateVars(extra: Record<string, unknown> = {}): Record<string, unknown> {
    const uname = {
      system: type(),
      node: hostname(),
      release: release(),
      version: version(),
      machine: machine(),
      processor: machine(),
    };
    return { ...this.config, ...uname, ...process.env, ...extra };
  }
}
