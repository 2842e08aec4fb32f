import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { DEFAULT_AGENT_TIMEOUT_SEC, summed, type TaskTimeouts } from '../../core/deadlines';
import { InputError } from '../../core/errors';
import type { StepPlan } from '../../core/task-steps';
import {
  unsupportedFields,
  type Artifact,
  type CollectHook,
  type Healthcheck,
  type StepConfig,
  type TaskConfig,
} from './config';
import {
  baselineNetwork,
  environmentOf,
  phaseNetwork,
  planNetworks,
  separateVerifier,
  type Environment,
  type Network,
} from './environment';
import { checkScript, readInstruction, readTaskConfig } from './read';

/** A Harbor task directory, as one of its steps sees it. Its `env` maps still hold their `${VAR}` templates. */
export interface Task {
  dir: string;
  instruction: string;
  /** Of all steps together. */
  timeouts: TaskTimeouts;
  agent: { user?: string; network: Network };
  verifier: {
    /** The folder that holds test.sh. */
    dir: string;
    /** The folders that make up /tests, each laid over the one before. None if the verifier's image holds the tests. */
    uploads: string[];
    user?: string;
    env: Record<string, string>;
    network: Network;
    /** Set if the verifier has a sandbox of its own. */
    environment?: Environment;
    collect: CollectHook[];
  };
  artifacts: Artifact[];
  solution: { dir: string; env: Record<string, string> };
  environment: Environment;
  /** Set if the task has [[steps]]: all of them, and what this one needs before its agent starts. */
  plan?: StepPlan;
  step?: { name: string; workdir: string; healthcheck?: Healthcheck };
  /** What the task asks for that trialflow does not honour on any sandbox. */
  unsupported: string[];
}

function timeoutsOf({ environment, agent, verifier, steps }: TaskConfig): TaskTimeouts {
  const build_sec = environment.build_timeout_sec;
  if (steps.length === 0)
    return { build_sec, agent_sec: agent.timeout_sec, verifier_sec: verifier.timeout_sec };
  // As in Harbor, a step's verifier does not fall back on the task's limit.
  return summed(
    build_sec,
    steps.map((step) => ({
      agent_sec: step.agent.timeout_sec ?? agent.timeout_sec ?? DEFAULT_AGENT_TIMEOUT_SEC,
      verifier_sec: step.verifier.timeout_sec,
    })),
  );
}

function verifierOf(dir: string, config: TaskConfig, step: StepConfig | undefined): Task['verifier'] {
  const { verifier } = config;
  const separate = separateVerifier(dir, config, step);
  const folders = [join(dir, 'tests'), ...(step ? [join(dir, 'steps', step.name, 'tests')] : [])];
  return {
    dir: folders.findLast((folder) => existsSync(join(folder, 'test.sh'))) ?? folders.at(-1) ?? dir,
    uploads: separate?.holdsTests ? [] : folders.filter((folder) => existsSync(folder)),
    user: step?.verifier.user ?? verifier.user,
    env: { ...verifier.env, ...step?.verifier.env },
    network:
      phaseNetwork(config, step, 'verifier') ??
      separate?.environment.network ??
      baselineNetwork(config.environment),
    environment: separate?.environment,
    collect: [...verifier.collect, ...(step?.verifier.collect ?? [])],
  };
}

function stepView(dir: string, config: TaskConfig, step: StepConfig | undefined): Task {
  const own = step ? join(dir, 'steps', step.name) : dir;
  const environment = environmentOf(config.environment, join(dir, 'environment'));
  const verifier = verifierOf(dir, config, step);
  const unsupported = unsupportedFields(config);
  // A Windows task has test.bat instead.
  if (unsupported.length === 0 && (verifier.environment ?? environment).dir === environment.dir)
    checkScript(join(verifier.dir, 'test.sh'));
  if (step && existsSync(join(own, 'workdir', 'setup.sh'))) checkScript(join(own, 'workdir', 'setup.sh'));
  const solution = join(existsSync(join(own, 'solution')) ? own : dir, 'solution');
  return {
    dir,
    instruction: readInstruction(join(own, 'instruction.md')),
    timeouts: timeoutsOf(config),
    agent: {
      user: step?.agent.user ?? config.agent.user,
      network: phaseNetwork(config, step, 'agent') ?? environment.network,
    },
    verifier,
    artifacts: [...config.artifacts, ...(step?.artifacts ?? [])],
    solution: { dir: solution, env: config.solution.env },
    environment,
    ...(step && {
      plan: {
        strategy: config.multi_step_reward_strategy,
        steps: config.steps.map(({ name, min_reward }) => ({ name, min_reward })),
      },
      step: { name: step.name, workdir: join(own, 'workdir'), healthcheck: step.healthcheck },
    }),
    unsupported,
  };
}

/** One view for each of the task's steps. Throws an InputError that names the file and the cause. */
export function loadTaskSteps(dir: string): Task[] {
  const config = readTaskConfig(join(dir, 'task.toml'));
  const steps = config.steps.length > 0 ? config.steps : [undefined];
  const views = steps.map((step) => stepView(dir, config, step));
  const phases = views.flatMap(({ agent, verifier }) =>
    verifier.environment ? [agent.network] : [agent.network, verifier.network],
  );
  for (const { environment, verifier } of views) {
    planNetworks(environment, phases);
    if (verifier.environment) planNetworks(verifier.environment, [verifier.network]);
  }
  return views;
}

export const loadTask = (dir: string): Task => loadTaskStep(dir, 0);

export function loadTaskStep(dir: string, taskStep: number): Task {
  const task = loadTaskSteps(dir)[taskStep];
  if (!task) throw new InputError(`${join(dir, 'task.toml')} no longer has a step ${taskStep + 1}.`);
  return task;
}

/** Whether a tool may be the task's own, which only its running servers can tell. */
export function offersTools(dir: string): boolean {
  try {
    return loadTask(dir).environment.mcpServers.length > 0;
  } catch (error) {
    if (error instanceof InputError) return false;
    throw error;
  }
}

/** The task as its separate verifier's sandbox is made from it. */
export function asVerifierTask(task: Task): Task | undefined {
  const { environment, user, network } = task.verifier;
  return environment && { ...task, environment, agent: { user, network } };
}
