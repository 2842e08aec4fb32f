import { clip, InputError } from '../../../core/errors';
import { housekeep } from '../../sandbox/housekeeping/housekeep';
import { installFolder } from '../../sandbox/housekeeping/install';
import { enterNetwork } from '../../sandbox/housekeeping/network';
import type { Sandbox } from '../../sandbox/sandbox';
import { bundledScript, sh } from '../../sandbox/shell';
import { resolveEnv } from '../../task/host-env';
import type { Task } from '../../task/task';
import type { PhaseContext } from '../context';
import { REWARD_FILES, withoutReadings, type Observed } from './findings';
import { restoringImageTests } from './image-tests';
import { MAX_REPORT_BYTES, testCounts } from './report';
import { MAX_REWARD_BYTES, parseReward } from './reward';
import { OutOfRoom } from './room';
import { withinVerifiersStorage } from './storage';

async function readRewards(
  sandbox: Sandbox,
  logs: string,
  output: string,
): Promise<Pick<Observed, 'readings' | 'why'>> {
  const [readings, said]: [Observed['readings'], string[]] = [[], []];
  for (const file of REWARD_FILES) {
    const bytes = await sandbox.readFile(`${logs}/${file}`, MAX_REWARD_BYTES + 1);
    if (!bytes) continue;
    try {
      const read = parseReward(file, bytes);
      readings.push({ file, ...read });
      said.push(`${file} says ${read.reward}`);
    } catch (error) {
      if (!(error instanceof InputError)) throw error;
      readings.push({ file });
      said.push(clip(error.message, 300));
    }
  }
  const found = said.join(', and ') || `it wrote neither reward.txt nor reward.json in ${logs}`;
  const tail = output
    .replace(/[^\S\n]+/g, ' ')
    .trim()
    .slice(-400);
  const printed = tail === '' ? 'It printed nothing.' : `Its output ended with: ${tail}`;
  return { readings, why: `tests/test.sh gave no reward: ${found}. ${printed}` };
}

/** The limit of the verifier of the task's current step. */
export const verifierLimitMs = ({ timeouts, taskStep }: PhaseContext): number =>
  1000 * (timeouts.steps?.[taskStep] ?? timeouts).verifier_sec;

/** Runs the task's verifier on what is in the sandbox, and keeps its output in `folder` of the trial's store. */
export async function runVerifier(
  context: PhaseContext,
  sandbox: Sandbox,
  task: Task,
  folder: string,
  /** Whether the agent has been in this sandbox. */
  isAgents: boolean,
): Promise<Observed> {
  const allowedMs = verifierLimitMs(context);
  const { tests, logs: allLogs, workdir } = sandbox.paths;
  const logs = `${allLogs}/verifier`;
  // A reward file that the agent planted goes, and so does the effect of its having removed a folder.
  // The folder itself cannot go if it is a volume that a sidecar shares.
  const after = sh`{ [[ -d ${allLogs} ]] || rm -f -- ${allLogs}; } && { rm -rf -- ${logs} || [[ -z $(ls -A -- ${logs} 2>&1) ]]; } && mkdir -p -- ${logs} ${workdir} && chmod 777 ${logs}`;
  const before = isAgents ? await restoringImageTests(sandbox, context) : undefined;
  await installFolder(sandbox, context, {
    from: task.verifier.uploads,
    to: tests,
    script: 'test.sh',
    before,
    after,
  });
  await enterNetwork(sandbox, context, task.environment, task.verifier.network);

  const startedAt = Date.now();
  const running = withinVerifiersStorage(sandbox, task, context.signal, (signal) =>
    sandbox.run({
      id: context.commandId('verifier'),
      script:
        bundledScript('phases/verify/bounded-log.sh') +
        sh`{ ${tests}/test.sh >>${logs}/test-stdout.txt 2>&1; :; } | keep_short ${logs}/test-stdout.txt`,
      timeoutMs: allowedMs,
      env: resolveEnv(task.verifier.env, context.pool.allow_env),
      user: task.verifier.user,
      signal,
    }),
  );
  const run = await running.catch((error: unknown) => {
    throw error instanceof OutOfRoom ? new OutOfRoom(Date.now() - startedAt) : error;
  });
  const output =
    run.output +
    (await housekeep(sandbox, context, 'verifier output', sh`cat -- ${logs}/test-stdout.txt`)).output;
  const report = await sandbox.readFile(`${logs}/report.json`, MAX_REPORT_BYTES + 1);
  context.assertCurrent();
  await context.store.put(context.trialId, `${folder}/test-stdout.txt`, output);
  if (report && report.length <= MAX_REPORT_BYTES)
    await context.store.put(context.trialId, `${folder}/report.json`, report);

  if (run.timedOut)
    return withoutReadings('timed_out', `tests/test.sh timed out after ${allowedMs / 1000} s.`, allowedMs);
  const counts = await testCounts(task.verifier.dir, report);
  return {
    ended: 'exited',
    allowedMs,
    tookMs: run.durationMs,
    tests: counts,
    ...(await readRewards(sandbox, logs, output)),
  };
}
