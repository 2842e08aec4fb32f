import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, rmSync, writeFileSync } from 'node:fs';
import { mkdir } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { sha256 } from '../../../core/digest';
import { TrialError } from '../../../core/errors';
import { readIntact, readText, writeOnce } from '../../../system/files';
import {
  descendantsOf,
  isAlive,
  kill,
  killAll,
  processStampSchema,
  stampOf,
} from '../../../system/processes';
import { runProgram } from '../../../system/programs';
import { bundledScript, quote, quoteAll, sh, SYSTEM_PATH } from '../shell';
import type { Image } from './image';
import { confine, HOSTNAME, isRootless, type Launcher } from './launcher';
import { cgroupBinds, createCgroups, planCgroups, ulimitCountsPids, type Limits } from './limits';
import { hasOwnNetwork, resolverConfig, startNetwork } from './network';
import { makePipes, tellKeeper } from './pipes';

/** Where a sandbox sees its control folder: read-only, and closed to every user but root. */
export const CONTROL_DIR = '/.trialflow-control';

/** The supervisor looks once a second. */
const EXIT_NOTED_MS = 3000;

const path = z.string().optional();

/** Written before anything starts, so that whatever starts can be found. */
const startedSchema = z.object({
  version: z.literal(1),
  supervisor: processStampSchema,
  cgroups: z.object({ cpu: path, memory: path, pids: path }),
  imageFolders: z.array(z.string()),
});

/** Written once the keeper listens. */
const readySchema = z.object({
  version: z.literal(1),
  processes: z.array(processStampSchema),
  /** The process that carries its traffic, if it has one. */
  network: z.array(processStampSchema),
  workdir: z.string(),
  user: z.string(),
  pidsLimit: z.number(),
});

export interface Plan {
  launcher: Launcher;
  image: Image;
  network: boolean;
  limits: Limits;
  expiresAt: number;
  binds?: [string, string][];
  /** A sandbox that nobody could resume ends with the process that started it. */
  endsWithWorker?: boolean;
}

/** The processes and files of one sandbox, all found from its folder. The caller keeps two from working on it at once. */
export class Instance {
  readonly control: string;
  readonly overlay: string;

  constructor(readonly dir: string) {
    this.control = join(dir, 'control');
    this.overlay = join(dir, 'overlay');
  }

  get started(): z.output<typeof startedSchema> | null {
    return readIntact(join(this.dir, 'started.json'), startedSchema);
  }

  get ready(): z.output<typeof readySchema> | null {
    return readIntact(join(this.dir, 'ready.json'), readySchema);
  }

  get isRunning(): boolean {
    return (this.ready?.network.every(isAlive) ?? false) && tellKeeper(this.control);
  }

  /** Of a launcher that has ended. NaN if its supervisor has not lived to tell, or it has not. */
  async exitCode(): Promise<number> {
    for (let waitedMs = 0; ; waitedMs += 50) {
      const [code, supervisor] = [parseInt(readText(join(this.dir, 'exit')) ?? ''), this.started?.supervisor];
      if (code >= 0 || !supervisor || !isAlive(supervisor) || waitedMs > EXIT_NOTED_MS) return code;
      await sleep(50);
    }
  }

  /** Replaces whatever the folder held. */
  async start(plan: Plan, signal: AbortSignal): Promise<void> {
    const { image, limits } = plan;
    await this.remove();
    await this.layOut(plan);
    signal.throwIfAborted();
    await this.launch(plan);
    while (!tellKeeper(this.control)) {
      const launcher = Number(readText(join(this.dir, 'launcher')));
      // Not `isAlive`: a program with threads looks like a zombie while it replaces itself, as Apptainer does.
      if (!existsSync(this.dir) || (launcher > 0 && !existsSync(`/proc/${launcher}`)))
        throw new LaunchError(readText(join(this.dir, 'log'))?.trim().slice(-1000) ?? 'it expired');
      await sleep(5, undefined, { signal });
    }
    const { workdir, user } = image;
    const processes = descendantsOf(this.started?.supervisor);
    const network =
      plan.network && hasOwnNetwork() ? [await startNetwork(this.dir, this.control, processes)] : [];
    const ready = { version: 1, processes, network, workdir, user, pidsLimit: limits.pids };
    writeOnce(join(this.dir, 'ready.json'), JSON.stringify(ready));
  }

  /** Process 1 is the last of a sandbox to go, so once this returns nothing runs in it. */
  async stop(): Promise<void> {
    const { started, ready } = this;
    rmSync(join(this.dir, 'ready.json'), { force: true });
    if (!started) return;
    const known = ready ? [...ready.processes, ...ready.network] : [];
    const processes = [started.supervisor, ...known, ...descendantsOf(started.supervisor, 4)];
    // The group holds whatever a launcher that is still starting has made since.
    if (isAlive(started.supervisor)) kill(-started.supervisor.pid);
    await killAll(processes);
  }

  async remove(): Promise<void> {
    if (!existsSync(this.dir)) return;
    await this.stop();
    await runProgram(['bash', '-p', '-c', `${this.hostScript()}remove_sandbox`]);
  }

  private async layOut({ image, network }: Plan): Promise<void> {
    await mkdir(this.control, { recursive: true, mode: 0o700 });
    // The overlay's root takes the mode of `upper`.
    await runProgram(['mkdir', '-p', '-m', '755', join(this.overlay, 'upper'), join(this.overlay, 'work')]);
    // Without other users, tar cannot give files to the owners that an archive names.
    const env = { ...(isRootless() && { TAR_OPTIONS: '--no-same-owner' }), HOSTNAME, ...image.env };
    const files = {
      variables: Object.entries(env)
        .map(([name, value]) => `${name}=${value}\0`)
        .join(''),
      'resolv.conf': network ? resolverConfig() : '',
      hosts: `127.0.0.1 localhost ${HOSTNAME}\n::1 localhost\n${(network && readText('/etc/hosts')) || ''}`,
      ...(isRootless() && { rootless: '' }),
    };
    for (const [name, content] of Object.entries(files)) writeFileSync(join(this.control, name), content);
    await makePipes(join(this.control, 'requests'), join(this.control, 'lifeline'));
  }

  private async launch(plan: Plan): Promise<void> {
    const { image, limits } = plan;
    const sharesNetwork = plan.network && !hasOwnNetwork();
    // In a session of its own, so that it outlives the worker and its Ctrl-C. It does nothing until it has its script.
    const supervisor = spawn('bash', ['-p', '-s'], {
      env: { PATH: process.env.PATH, HOME: process.env.HOME },
      cwd: '/',
      detached: true,
      stdio: ['pipe', 'ignore', 'ignore'],
    });
    await once(supervisor, 'spawn');
    supervisor.unref();
    let script = '';
    try {
      const cgroups = planCgroups(`trialflow-${sha256(this.dir).slice(0, 16)}`, limits);
      const imageFolders = [image.root, image.layer ?? image.root];
      const started = { version: 1, supervisor: stampOf(supervisor.pid ?? 0), cgroups, imageFolders };
      writeOnce(join(this.dir, 'started.json'), JSON.stringify(started));
      createCgroups(cgroups, limits);

      const expires = Math.ceil(plan.expiresAt / 1000);
      const maxProcesses = cgroups.pids === undefined && ulimitCountsPids() ? limits.pids : '';
      const keeper = ['sandbox/become.sh', 'sandbox/overlay/keeper.sh'].map(bundledScript).join('');
      writeFileSync(
        join(this.control, 'keeper'),
        keeper + sh`keep ${CONTROL_DIR} ${expires} ${maxProcesses}`,
      );
      const binds = [...cgroupBinds(cgroups), ...(plan.binds ?? [])];
      binds.push([this.control, CONTROL_DIR]);
      const argv = [
        ...confine(plan.launcher, { ...image, overlay: this.overlay, binds, sharesNetwork }),
        ...['/usr/bin/env', '-i', `PATH=${SYSTEM_PATH}:${image.env.PATH ?? ''}`],
        ...['bash', '-p', `${CONTROL_DIR}/keeper`],
      ];
      const owner = plan.endsWithWorker ? process.pid : '';
      script = `${this.hostScript()}${sh`supervise ${expires} ${owner}`} ${quoteAll(argv)}\n`;
    } finally {
      supervisor.stdin.on('error', () => undefined).end(script);
    }
  }

  private hostScript(): string {
    const cgroups = [...new Set(Object.values(this.started?.cgroups ?? {}))].map(quote);
    const sources = ['process-tree', 'remove-folder', 'overlay/supervisor'];
    return (
      sources.map((name) => bundledScript(`sandbox/${name}.sh`)).join('') +
      `dir=${quote(this.dir)} cgroups=(${cgroups.join(' ')})\n`
    );
  }
}

/** The launcher gave up. An image without bash is the task's fault, and anything else the machine's. */
class LaunchError extends TrialError {
  constructor(detail: string) {
    const lacksBash = /(bash|env)\W+(No such file|not found)/i.test(detail);
    super(
      lacksBash ? 'task' : 'sandbox',
      `The sandbox did not start${lacksBash ? '; its image needs bash and coreutils' : ''}: ${detail}`,
    );
  }
}
