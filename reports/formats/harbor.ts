/** A Harbor job directory, as `harbor view` and Harbor's own models read it. */
import { basename, dirname, join } from 'node:path';
import type { TrialResult } from '../../core/result';
import { groupBy, mean, rewardsOf, scoreboard, sum } from '../../core/scoreboard';
import type { Store } from '../../store/store';
import { trajectoryOf, type Selection } from '../selection';
import { agentOf, writeJson, type AgentInfo } from './common';
import { agentConfig, exceptionOf, uuidOf, writeTrial } from './harbor-trial';

function idsBy(results: TrialResult[], keyOf: (result: TrialResult) => string | undefined): object {
  const keyed = results.filter((result) => keyOf(result) !== undefined);
  const groups = [...groupBy(keyed, (result) => keyOf(result) ?? '')];
  return Object.fromEntries(groups.map(([key, members]) => [key, members.map(({ id }) => id)]));
}

function evalStats(results: TrialResult[]): object {
  const scored = results.filter(({ status }) => status === 'scored');
  const names = new Set(scored.flatMap(({ rewards }) => Object.keys(rewards ?? {})));
  const { pass_at_k, groups } = scoreboard(results);
  return {
    n_trials: scored.length,
    n_errors: results.filter(exceptionOf).length,
    metrics: scored.length > 0 ? [{ mean: mean(rewardsOf(scored)) }] : [],
    pass_at_k: Object.fromEntries(
      pass_at_k.filter((pass) => pass.k > 1 && pass.groups === groups).map(({ k, value }) => [k, value]),
    ),
    reward_stats: Object.fromEntries(
      [...names].map((name) => [name, idsBy(scored, ({ rewards }) => rewards?.[name]?.toString())]),
    ),
    exception_stats: idsBy(results, (result) => exceptionOf(result)?.type),
  };
}

/** `jobDir` is absolute. `tasksDir` locates the tasks of trials that came through a gateway. */
export async function writeHarborJob(
  store: Store,
  { results, runs, unfinished }: Selection,
  jobDir: string,
  tasksDir: string | undefined,
): Promise<void> {
  const taskDirs = new Map(runs.flatMap((run) => Object.entries(run.task_dirs)));
  const taskDirOf = (task: string): string => taskDirs.get(task) ?? join(tasksDir ?? '', task);
  const trials: { result: TrialResult; agent: AgentInfo }[] = [];
  for (const result of results) {
    const trajectory = await trajectoryOf(store, result.id);
    await writeTrial(store, result, trajectory, { jobDir, taskDir: taskDirOf(result.task) });
    trials.push({ result, agent: agentOf(trajectory) });
  }

  const evals = [
    ...groupBy(trials, ({ agent }) => [agent.name, agent.model, 'adhoc'].filter(Boolean).join('__')),
  ];
  const tokens = (key: 'prompt_tokens' | 'completion_tokens'): number | null => {
    const counts = results.flatMap(({ usage }) => usage?.[key] ?? []);
    return counts.length > 0 ? sum(counts) : null;
  };
  await writeJson(join(jobDir, 'config.json'), {
    job_name: basename(jobDir),
    jobs_dir: dirname(jobDir),
    agents: evals.flatMap(([, members]) => members.slice(0, 1).map(({ agent }) => agentConfig(agent))),
    tasks: [...new Set(results.map(({ task }) => task))].map((task) => ({ path: taskDirOf(task) })),
  });
  const endedAt = results
    .map((result) => result.finished_at)
    .sort()
    .at(-1);
  await writeJson(join(jobDir, 'result.json'), {
    id: uuidOf(jobDir),
    started_at: results.map((result) => result.submitted_at).sort()[0],
    updated_at: endedAt,
    finished_at: unfinished > 0 ? null : endedAt,
    n_total_trials: results.length + unfinished,
    stats: {
      n_completed_trials: results.length,
      n_errored_trials: results.filter(exceptionOf).length,
      n_cancelled_trials: results.filter(({ status }) => status === 'aborted').length,
      n_pending_trials: unfinished,
      evals: Object.fromEntries(
        evals.map(([key, members]) => [key, evalStats(members.map(({ result }) => result))]),
      ),
      n_input_tokens: tokens('prompt_tokens'),
      n_output_tokens: tokens('completion_tokens'),
    },
  });
}
