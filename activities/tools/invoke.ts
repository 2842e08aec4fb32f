/** Makes one call of a tool: its time limit, its commands, and what may not happen twice. */
import { sha256 } from '../../core/digest';
import { TrialError } from '../../core/errors';
import type { CommandRun } from '../../core/trajectory';
import { WorkClock } from '../../system/work-clock';
import type { Attempt } from '../state/attempt';
import { checkVariables, type Arguments, type Call, type Tool, type ToolReply } from './tool';

/** What the agent's session lends to a call. */
export interface CallSite {
  context: Attempt;
  /** Tells the call from the trial's others. Fit for a file name. */
  id: string;
  timeoutMs: number;
  isStalled: () => boolean;
  /** Runs a command once for each `label`. */
  exec(
    label: string,
    script: string,
    options: { timeoutMs: number; env: Record<string, string> },
  ): Promise<CommandRun>;
}

export async function invoke(
  name: string,
  tool: Tool,
  args: Arguments,
  site: CallSite,
  situation: Call['situation'],
): Promise<ToolReply> {
  const { context, id, timeoutMs } = site;
  const over = new AbortController();
  const clock = new WorkClock(site.isStalled);
  clock.after(timeoutMs, () => over.abort());
  const commands: Promise<unknown>[] = [];
  const faults: unknown[] = [];
  const timesRun = new Map<string, number>();
  let ended = false;

  const call: Call = {
    trialId: context.trialId,
    situation,
    signal: AbortSignal.any([context.signal, over.signal]),
    isOverdue: () => over.signal.aborted,
    exec(script, env = {}) {
      checkVariables(env);
      const command = sha256(JSON.stringify([script, env]));
      const times = timesRun.get(command) ?? 0;
      timesRun.set(command, times + 1);
      const leftMs = timeoutMs - clock.elapsedMs;
      if (ended || (leftMs <= 0 && commands.length > 0))
        return Promise.resolve({
          command: script,
          output: '',
          returncode: -1,
          timed_out: true,
          out_of_memory: false,
        });
      // Named by what it is, a command finds its own record even if a repeated call takes another path.
      const run = site.exec(`${command}/${times}`, script, { timeoutMs: Math.max(leftMs, 1), env });
      commands.push(run.catch((error: unknown) => faults.push(error)));
      return run;
    },
    commit() {
      context.assertCurrent();
      if (!context.markers.callBegun(id).set())
        throw new TrialError(
          'sandbox',
          `A call of the tool ${name} was interrupted, and its outcome is unknown. If calling it twice is safe, give it "repeatable: true".`,
        );
    },
  };

  const [outcome] = await Promise.allSettled([tool.call(args, call)]);
  ended = true;
  clock.stop();
  // No command may outlive its turn, and a module that catches a sandbox's fault must not make an observation of it.
  await Promise.all(commands);
  if (faults.length > 0) throw faults[0];
  if (outcome.status === 'rejected') throw outcome.reason;
  return outcome.value;
}
