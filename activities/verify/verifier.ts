import { InputError, TrialError } from '../../core/errors';
import { zeroVerdict, type Verdict } from '../../core/outcome';
import type { Host } from '../host';
import { housekeep } from '../housekeeping';
import { installFolder } from '../install';
import type { Sandbox } from '../sandbox/sandbox';
import { sh } from '../sandbox/shell';
import { enterNetwork } from '../setup/network';
import type { StepContext } from '../steps';
import { resolveEnv } from '../task/host-env';
import type { Task } from '../task/task';
import { MAX_REPORT_BYTES, testCounts } from './report';
import { MAX_REWARD_BYTES, parseReward } from './reward';

async function readReward(
  sandbox: Sandbox,
  logs: string,
  output: string,
): Promise<Pick<Verdict, 'reward' | 'rewards'>> {
  try {
    for (const file of ['reward.json', 'reward.txt']) {
      const bytes = await sandbox.readFile(`${logs}/${file}`, MAX_REWARD_BYTES + 1);
      if (bytes) return parseReward(file, bytes);
    }
    throw new InputError(`it wrote neither reward.txt nor reward.json in ${logs}`);
  } catch (error) {
    if (!(error instanceof InputError)) throw error;
    const printed =
      output.trim() === '' ? 'It printed nothing.' : `Its output ended with: ${output.trim().slice(-600)}`;
    throw new TrialError('verifier', `tests/test.sh gave no reward: ${error.message}. ${printed}`);
  }
}

/** Runs the task's verifier on what is in the sandbox, and keeps its output in `folder` of the trial's store. */
export async function runVerifier(
  host: Host,
  context: StepContext,
  sandbox: Sandbox,
  task: Task,
  folder: string,
): Promise<Verdict> {
  const { lease, signal } = context;
  const { timeouts } = lease.data;
  const { verifier_sec } = timeouts.steps?.[lease.taskStep] ?? timeouts;
  const { tests, logs: allLogs, workdir } = sandbox.paths;
  const logs = `${allLogs}/verifier`;
  // A reward file that the agent planted goes, and so does the effect of its having removed a folder.
  // The folder itself cannot go if it is a volume that a sidecar shares.
  const after = sh`{ [[ -d ${allLogs} ]] || rm -f -- ${allLogs}; } && { rm -rf -- ${logs} || [[ -z $(ls -A -- ${logs} 2>&1) ]]; } && mkdir -p -- ${logs} ${workdir} && chmod 777 ${logs}`;
  await installFolder(sandbox, context, { from: task.verifier.uploads, to: tests, script: 'test.sh', after });
  await enterNetwork(sandbox, context, task.environment, task.verifier.network);

  const run = await sandbox.run({
    id: lease.commandId('verifier'),
    script: sh`${tests}/test.sh >${logs}/test-stdout.txt 2>&1`,
    timeoutMs: 1000 * verifier_sec,
    env: resolveEnv(task.verifier.env, lease.data.pool.allow_env),
    user: task.verifier.user,
    signal,
  });
  const output =
    run.output +
    (await housekeep(sandbox, context, 'verifier output', sh`cat -- ${logs}/test-stdout.txt`)).output;
  await sandbox.sidecars?.assertIntact();
  const report = await sandbox.readFile(`${logs}/report.json`, MAX_REPORT_BYTES + 1);
  context.assertCurrent();
  await host.store.put(lease.id, `${folder}/test-stdout.txt`, output);
  if (report && report.length <= MAX_REPORT_BYTES)
    await host.store.put(lease.id, `${folder}/report.json`, report);

  if (run.timedOut)
    return zeroVerdict(`the verifier timed out after ${verifier_sec} s`, {
      timed_out: true,
    });
  const reward = await readReward(sandbox, logs, output.replace(/[^\S\n]+/g, ' '));
  return { ...reward, timed_out: false, tests: await testCounts(task.verifier.dir, report) };
}
