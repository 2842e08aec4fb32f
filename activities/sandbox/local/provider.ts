import { spawn } from 'node:child_process';
import { existsSync } from 'node:fs';
import { cp, mkdir, readFile, realpath, rename, rm, writeFile } from 'node:fs/promises';
import { join, relative } from 'node:path';
import { z } from 'zod';
import { InputError, messageOf } from '../../../core/errors';
import { writeOnce } from '../../../system/files';
import { withLock } from '../../../system/lock';
import { runProgram } from '../../../system/programs';
import type { Task } from '../../task/task';
import { Connections } from '../connections';
import { folderOf, listFolders } from '../folders';
import { named, type Gaps } from '../gaps';
import { sandboxMark } from '../marks';
import type { Backend, RunnerSandbox } from '../runner-sandbox';
import { SandboxLostError, type SandboxProvider, type SandboxRef, type SandboxSpec } from '../sandbox';
import { bundledScript, sh } from '../shell';
import { localChannel } from './channel';

const configSchema = z.object({ version: z.literal(1), env: z.record(z.string(), z.string()) });

/** A command that prints its environment must not put the operator's keys in a trajectory. */
const CREDENTIAL = /KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL/i;

/** Sandboxes that are a private folder on this machine. They isolate nothing. */
export class LocalProvider implements SandboxProvider {
  private readonly connections = new Connections();

  constructor(private readonly root: string) {}

  async check(): Promise<string> {
    try {
      const version = await runProgram(['bash', '-c', 'echo "$BASH_VERSION"']);
      return `bash ${version.trim()} on this machine, with no isolation`;
    } catch (error) {
      throw new InputError(`The local sandbox needs bash on PATH: ${messageOf(error)}`);
    }
  }

  gaps({ environment, agent, verifier }: Task): Gaps {
    return {
      refused: named({
        'agent.user': agent.user,
        'verifier.user': verifier.user,
        'environment.workdir': environment.workdir,
        'environment.network_mode = "no-network"': !environment.network,
      }),
      ignored: named({
        'the image': environment.hasDockerfile || environment.image,
        'environment.cpus': environment.cpus,
        'environment.memory_mb': environment.memoryMb,
        'environment.storage_mb': environment.storageMb,
      }),
    };
  }

  async create(spec: SandboxSpec): Promise<RunnerSandbox> {
    const dir = folderOf(this.root, spec);
    await mkdir(dir, { recursive: true, mode: 0o700 });
    await withLock(join(dir, 'workspace'), () => populate(dir, spec));
    if (writeOnce(join(dir, 'kept'), '')) this.endAt(spec.expiresAt, dir);
    const sandbox = await this.open(spec);
    await sandbox.prepare();
    return sandbox;
  }

  open(ref: SandboxRef): Promise<RunnerSandbox> {
    const dir = folderOf(this.root, ref);
    return this.connections.open(dir, () => backendIn(dir));
  }

  list(trialId?: string): Promise<SandboxRef[]> {
    return Promise.resolve(listFolders(this.root, trialId));
  }

  async destroy(ref: SandboxRef): Promise<void> {
    const dir = folderOf(this.root, ref);
    this.connections.close(dir);
    await runProgram(['bash', '-p', '-c', removal(dir)]);
  }

  storagePath(): Promise<undefined> {
    return Promise.resolve(undefined);
  }

  prune(): Promise<number> {
    return Promise.resolve(0);
  }

  close(): void {
    this.connections.closeAll();
  }

  /** Leaves a shell behind that removes the sandbox when it expires. `destroy` ends it like any of the sandbox's processes. */
  private endAt(expiresAt: number, dir: string): void {
    const seconds = Math.ceil((expiresAt - Date.now()) / 1000);
    const script =
      bundledScript('sandbox/process-tree.sh') +
      sh`while [[ -d ${dir} && SECONDS -lt ${seconds} ]]; do nap 1; done
         unset TRIALFLOW_SANDBOX; exec bash -p -c ${removal(dir)}`;
    const keeper = spawn('bash', ['-p', '-s'], {
      env: { PATH: process.env.PATH, TRIALFLOW_SANDBOX: markOf(dir) },
      cwd: '/',
      detached: true,
      stdio: ['pipe', 'ignore', 'ignore'],
    });
    // Without bash no runner starts either, and that error is reported.
    keeper
      .on('error', () => undefined)
      .stdin.on('error', () => undefined)
      .end(script);
    keeper.unref();
  }
}

/** Gives a sandbox the task's files. The workspace appears last and whole, so a create that was cut short is redone. */
async function populate(dir: string, { task, env }: SandboxSpec): Promise<void> {
  const [staging, workspace] = [join(dir, 'staging'), join(dir, 'workspace')];
  if (existsSync(workspace)) return;
  await rm(staging, { recursive: true, force: true });
  await mkdir(staging);
  if (existsSync(task.environment.dir)) {
    const source = await realpath(task.environment.dir);
    const filter = (path: string): boolean => relative(source, path) !== 'Dockerfile';
    await cp(source, staging, { recursive: true, verbatimSymlinks: true, filter });
  }
  await writeFile(join(dir, 'config.json'), JSON.stringify({ version: 1, env }), { mode: 0o600 });
  await rename(staging, workspace);
}

const markOf = (dir: string): string => sandboxMark(join(dir, 'state'));

/** The config goes first, so that whoever sees a runner die finds the sandbox lost rather than broken. */
function removal(dir: string): string {
  return (
    bundledScript('sandbox/process-tree.sh') +
    bundledScript('sandbox/remove-folder.sh') +
    sh`rm -f -- ${dir}/config.json
       kill_tree TRIALFLOW_SANDBOX=${markOf(dir)}
       remove_folder ${dir}`
  );
}

async function backendIn(dir: string): Promise<Backend> {
  const config = join(dir, 'config.json');
  const diagnose = (): Promise<void> =>
    existsSync(config)
      ? Promise.resolve()
      : Promise.reject(new SandboxLostError(`its folder ${dir} is gone`, { mayBeOwnDoing: true }));
  await diagnose();
  const paths = {
    workdir: join(dir, 'workspace'),
    tests: join(dir, 'tests'),
    solution: join(dir, 'solution'),
    logs: join(dir, 'logs'),
    state: join(dir, 'state'),
  };
  const env = {
    ...Object.fromEntries(
      Object.entries(process.env).filter(([name]) => !CREDENTIAL.test(name) && !name.startsWith('GIT_')),
    ),
    ...configSchema.parse(JSON.parse(await readFile(config, 'utf8'))).env,
    TRIALFLOW_SANDBOX: markOf(dir),
    TRIALFLOW_TESTS_DIR: paths.tests,
    TRIALFLOW_SOLUTION_DIR: paths.solution,
    TRIALFLOW_LOGS_DIR: paths.logs,
    // Git must not find a repository that happens to hold the data directory.
    GIT_CEILING_DIRECTORIES: dir,
  };
  return {
    paths,
    admin: undefined,
    ownCgroup: false,
    outside: { disks: [dir] },
    connect: () => localChannel(env),
    diagnose,
    upload: async (hostDir, path) =>
      cp(await realpath(hostDir), path, { recursive: true, verbatimSymlinks: true }),
    diskUsage: () => Promise.resolve(undefined),
  };
}
