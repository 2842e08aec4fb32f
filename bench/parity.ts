// Runs tasks through Harbor and trialflow, one trial at a time, and compares their verdicts. See docs/parity.md.
import { Command } from 'commander';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { appendFileSync, cpSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { basename, join, resolve } from 'node:path';
import { text } from 'node:stream/consumers';
import { z } from 'zod';
import { findTaskDirs } from '../activities/task/find';
import { clip } from '../core/errors';
import { trialResultSchema } from '../core/result';
import { listDir, readJson, readText } from '../system/files';
import { runProgram, table } from './support/program';

const AGENTS = ['oracle', 'nop'];
const CLI = join(__dirname, '..', 'dist', 'cli', 'main.js');

type Rewards = Record<string, number> | null | undefined;
interface Outcome {
  rewards: Rewards;
  steps: Rewards[];
  error: string | undefined;
}
/** By the name of the task's folder. */
type Outcomes = Map<string, Outcome>;

const verifierResult = z.object({ rewards: z.record(z.string(), z.number()).nullable() }).nullable();
const harborResultSchema = z.object({
  task_id: z.object({ path: z.string() }),
  verifier_result: verifierResult,
  step_results: z.array(z.object({ verifier_result: verifierResult })).nullable(),
  exception_info: z.object({ exception_message: z.string() }).nullable(),
});

/** Its exit code says nothing that the results do not. */
async function output(command: string, args: string[], signal: AbortSignal): Promise<string> {
  const env = { ...process.env, HARBOR_TELEMETRY: 'off', LITELLM_LOCAL_MODEL_COST_MAP: 'True' };
  const child = spawn(command, args, { env, stdio: ['ignore', 'pipe', 'inherit'] });
  // Both clean up after SIGINT, which is waited for.
  signal.addEventListener('abort', () => child.kill('SIGINT'));
  const [printed] = await Promise.all([text(child.stdout), once(child, 'close')]);
  signal.throwIfAborted();
  return printed;
}

/** Keeps its results in `dir`, so that a comparison can be stopped and go on. */
interface System {
  run(tasksDir: string, agent: string, signal: AbortSignal): Promise<void>;
  outcomes(agent: string): Outcomes;
}

const harborIn = (dir: string, command: string): System => ({
  async run(tasksDir, agent, signal) {
    const flags = [
      '--n-concurrent',
      '1',
      '--jobs-dir',
      dir,
      '--job-name',
      `${agent}-${Date.now()}`,
      '--quiet',
      '--yes',
    ];
    console.error(await output(command, ['run', '--path', tasksDir, '--agent', agent, ...flags], signal));
  },
  outcomes(agent) {
    const files = listDir(dir)
      .filter((job) => job.startsWith(agent))
      .sort()
      .flatMap((job) => listDir(join(dir, job)).map((trial) => join(dir, job, trial, 'result.json')));
    return new Map(
      files
        .flatMap((file) => readJson(file, harborResultSchema) ?? [])
        .map(({ task_id, verifier_result, step_results, exception_info }) => [
          basename(task_id.path),
          {
            rewards: verifier_result?.rewards,
            steps: (step_results ?? []).map((step) => step.verifier_result?.rewards),
            error: exception_info?.exception_message,
          },
        ]),
    );
  },
});

const trialflowIn = (dir: string): System => ({
  async run(tasksDir, agent, signal) {
    const flags = ['--agent', agent, '--max-concurrent', '1', '--data-dir', join(dir, 'data'), '--json'];
    const printed = await output(process.execPath, [CLI, 'run', tasksDir, ...flags], signal);
    appendFileSync(join(dir, `trialflow-${agent}.jsonl`), printed);
  },
  outcomes(agent) {
    const lines = (readText(join(dir, `trialflow-${agent}.jsonl`)) ?? '').split('\n').filter(Boolean);
    return new Map(
      lines.map((line) => {
        const { task, reward, rewards, steps = [], error } = trialResultSchema.parse(JSON.parse(line));
        return [
          task,
          {
            rewards: reward === null ? null : rewards,
            steps: steps.map((step) => step.rewards),
            error: error?.message,
          },
        ];
      }),
    );
  },
});

function verdictText(rewards: Rewards): string {
  if (!rewards) return 'none';
  const parts = Object.entries(rewards).sort(([a], [b]) => (a < b ? -1 : 1));
  return parts.map(([key, value]) => `${key === 'reward' ? '' : `${key}=`}${+value.toFixed(6)}`).join(' ');
}

function cell(outcome: Outcome | undefined): string {
  const steps = outcome?.steps.map(verdictText).join(', ');
  return verdictText(outcome?.rewards) + (steps ? ` (${steps})` : '');
}

/** Both systems get the same copies. */
function copyTasks(tasks: string[], to: string, keepsNetwork: boolean): void {
  rmSync(to, { recursive: true, force: true });
  for (const task of tasks) {
    const copy = join(to, basename(task));
    cpSync(task, copy, { recursive: true, verbatimSymlinks: true });
    const toml = join(copy, 'task.toml');
    const offline = /^(network_mode = "no-network"|allow_internet = false).*$/gm;
    if (keepsNetwork) writeFileSync(toml, readFileSync(toml, 'utf8').replace(offline, ''));
  }
}

runProgram(async (signal) => {
  const program = new Command('parity')
    .argument('<folder...>', 'tasks, or folders of tasks')
    .option('--harbor <command>', "Harbor's command", 'harbor')
    .option('--keep-network', 'leave out "no-network", for which Harbor needs images from a registry', false)
    .option('--dir <folder>', 'keep the trials here, and run only those that have no verdict there yet')
    .parse();
  const options = program.opts<{ harbor: string; keepNetwork: boolean; dir?: string }>();
  const tasks = program.args.flatMap(findTaskDirs);
  const names = tasks.map((task) => basename(task));
  if (new Set(names).size < names.length) throw new Error('Two of the tasks have the same name.');
  const dir = resolve(options.dir ?? mkdtempSync(join(tmpdir(), 'trialflow-parity-')));
  try {
    const [harbor, trialflow] = [harborIn(dir, options.harbor), trialflowIn(dir)];
    for (const agent of AGENTS) {
      for (const system of [trialflow, harbor]) {
        const known = system.outcomes(agent);
        const due = tasks.filter((task) => !known.get(basename(task))?.rewards);
        copyTasks(due, join(dir, 'tasks'), options.keepNetwork);
        if (due.length > 0) await system.run(join(dir, 'tasks'), agent, signal);
      }
    }
    const runs = AGENTS.map((agent) => [harbor.outcomes(agent), trialflow.outcomes(agent)] as const);
    const rows = names.map((name) => {
      const pairs = runs.map(([theirs, ours]) => [theirs.get(name), ours.get(name)] as const);
      for (const outcome of pairs.flat())
        if (outcome?.error) console.error(`${name}: ${clip(outcome.error, 500)}`);
      // Two failures are not an agreement.
      const agrees = pairs.every(([theirs, ours]) => theirs?.rewards && cell(theirs) === cell(ours));
      return [name, ...pairs.flat().map(cell), agrees ? 'yes' : 'no'];
    });
    console.log(
      table(
        ['Task', ...AGENTS.flatMap((agent) => [`Harbor, ${agent}`, `trialflow, ${agent}`]), 'Agree'],
        rows,
      ),
    );
    return rows.every((row) => row.at(-1) === 'yes') ? 0 : 1;
  } finally {
    if (options.dir === undefined) rmSync(dir, { recursive: true, force: true });
  }
});
