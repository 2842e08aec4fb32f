/** `check --run`: proves tasks sound by running them. */
import { basename } from 'node:path';
import { obstacles } from '../../activities/sandbox/runnable';
import type { Task } from '../../activities/task/task';
import { parseTrialRequest } from '../../core/request-checks';
import type { Grading, TrialSpec } from '../../core/request';
import type { TrialResult } from '../../core/result';
import { checkLabels, flaws } from '../../core/soundness';
import { runBatch } from './batch';
import type { Settings } from '../options/settings';
import { venueOf } from '../options/tasks';
import { plain } from '../../reports/text';
import { checkHost } from '../with-worker';

/** Returns the exit code. */
export async function proveSound(
  tasks: Task[],
  request: Grading,
  repeats: number,
  settings: Settings,
): Promise<number> {
  const venue = venueOf(settings);
  const cases = tasks.map((task, index) => {
    const specFor = (name: string): TrialSpec =>
      parseTrialRequest(
        { ...request, task: basename(task.dir), agent: { name }, labels: checkLabels(index, name) },
        {},
      );
    const specs = [specFor('oracle'), specFor('nop')] as const;
    return { task, specs, blocked: obstacles(task, specs[0], venue) };
  });
  const jobs = cases
    .filter(({ blocked }) => blocked.length === 0)
    .flatMap(({ task, specs }) => specs.map((spec) => ({ taskDir: task.dir, spec })))
    .flatMap((job) => Array.from({ length: repeats }, () => job));

  let results: TrialResult[] = [];
  if (jobs.length > 0) {
    await checkHost(settings);
    const outcome = await runBatch(jobs, settings, false);
    if (outcome.exitCode > 1) return outcome.exitCode;
    results = outcome.results;
  }
  console.log('');
  const verdicts = cases.map(({ task, specs, blocked }) => {
    const [oracle = [], idle = []] = specs.map((spec) =>
      results.filter(({ labels }) => labels.check === spec.labels.check),
    );
    const found = blocked.length > 0 ? blocked : flaws(oracle, idle);
    const word = blocked.length > 0 ? 'not run' : found.length > 0 ? 'unsound' : 'sound  ';
    console.log(plain([`${word}  ${task.dir}`, ...found.map((flaw) => `         ${flaw}`)].join('\n')));
    return found.length === 0;
  });
  return verdicts.every(Boolean) ? 0 : 1;
}
