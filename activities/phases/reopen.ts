/** Makes a sandbox what a trial's was, outside any trial. */
import { posix } from 'node:path';
import { underConfig } from '../../core/agent-config';
import { digestOf } from '../../core/digest';
import type { Pool } from '../../core/pool';
import { hasPolicy } from '../../core/request';
import type { Remains } from '../../store/remains';
import type { Store } from '../../store/store';
import { configEnv } from '../agent/manner';
import { assertSameKind, readCheckpoints, restoreFiles } from '../checkpoint/restore';
import { loginEnvironment } from '../sandbox/housekeeping/login-env';
import { enterNetwork } from '../sandbox/housekeeping/network';
import { assertRunnable } from '../sandbox/runnable';
import type { SandboxProvider } from '../sandbox/sandbox';
import type { Seat } from '../sandbox/terminal/terminal';
import type { TaskCache } from '../task/cache';
import { requestEnv } from '../task/host-env';
import { loadTask } from '../task/task';
import { Scripts } from '../workspace/scripts';
import { Workspace } from '../workspace/workspace';
import { configDigest } from './checkpoints';
import { provision, type Provisioning } from './provision';
import { restoreWork } from './run-agent';
import { MAIN, taskIn } from './sandboxes';

/** The sandbox then ends itself, in case its process was killed and nothing has reaped it. */
const LIFETIME_MS = 24 * 3_600_000;

export interface Reopener {
  /** Names the new sandbox, in place of a trial's id. */
  id: string;
  store: Store;
  taskCache: TaskCache;
  provider: SandboxProvider;
  pool: Pool;
  signal: AbortSignal;
  note: (message: string) => void;
}

async function contextFor(host: Reopener, { task: pinned, spec: asked }: Remains): Promise<Provisioning> {
  const { id, provider, pool, signal } = host;
  const spec = underConfig(asked, pool.agent_config);
  const task = loadTask('dir' in pinned ? pinned.dir : await host.taskCache.fetch(pinned.sha256));
  const { guards, env } = spec;
  const venue = { sandbox: pool.sandbox, provider, allowEnv: pool.allow_env };
  assertRunnable(task, { agent: { name: 'nop' }, guards, env }, venue);
  let waitedFor: string | undefined;
  return {
    ...{ provider, pool, signal, spec },
    trialId: id,
    task_dir: task.dir,
    taskStep: 0,
    timeouts: task.timeouts,
    attempt: 1,
    deadlineAt: Date.now() + LIFETIME_MS,
    commandId: (label) => digestOf([id, label]).slice(0, 32),
    assertCurrent: () => signal.throwIfAborted(),
    isClosed: () => false,
    reportWait: (wait) => {
      if (wait && wait.why !== waitedFor) host.note(`Waiting: ${wait.why}`);
      waitedFor = wait?.why;
    },
  };
}

/** Gives the agent's place in the new sandbox. The caller destroys that, whether or not this succeeds. */
export async function reopen(host: Reopener, remains: Remains): Promise<Seat> {
  const { store, pool } = host;
  const { line } = remains;
  if (line) assertSameKind(line.ground, pool.sandbox === 'local');
  const context = await contextFor(host, remains);
  const { agent, env } = context.spec;
  const config = agent.name === 'bash' ? pool.agent_config : undefined;
  if (line && agent.name === 'bash' && line.ground.agent_config !== configDigest(pool))
    host.note('The trial had another --agent-config, which may set the working directory and variables.');

  const sandbox = await provision(context, MAIN, { deadline_at: context.deadlineAt, cleanup_ms: 0 });
  const first = taskIn(context, MAIN);
  const task = taskIn({ ...context, taskStep: line?.points.at(-1)?.step ?? 0 }, MAIN);
  const { user, network } = task.agent;
  const login = async (): Promise<Record<string, string> | null> =>
    agent.login_shell !== false && hasPolicy(agent.name) && pool.sandbox !== 'local'
      ? loginEnvironment(sandbox, context, user)
      : null;
  await enterNetwork(sandbox, context, task.environment, network);
  // Before the policy's files can change it, unless the user is a later step's, whom those may bring.
  let loginEnv = user === first.agent.user ? await login() : undefined;

  const workspace = new Workspace(new Scripts(sandbox, context));
  if (line) {
    const checkpoints = await readCheckpoints(store, line.points);
    await restoreFiles(workspace.scripts, { store, ground: line.ground, checkpoints }, () =>
      Promise.resolve(),
    );
  } else await restoreWork(store, remains.id, workspace, await workspace.baseline(), user);
  loginEnv ??= await login();

  return {
    sandbox,
    caller: context,
    user,
    cwd: posix.resolve(sandbox.paths.workdir, config?.cwd ?? '.'),
    env: { ...loginEnv, ...(config && configEnv(config)), ...requestEnv(env, pool.allow_env).env },
  };
}
