/** Predictions for SWE-bench's harness, which keeps one for each instance. */
import { isUtf8 } from 'node:buffer';
import { appendFile } from 'node:fs/promises';
import { basename } from 'node:path';
import { InputError } from '../../core/errors';
import type { TrialResult } from '../../core/result';
import { groupBy } from '../../core/scoreboard';
import { FILE, type Store } from '../../store/store';
import { trajectoryOf } from '../selection';
import { agentOf, jsonText, write } from './common';

/** Takes trial number `sample` of each task, whatever its reward. Returns how many it wrote, and what a reader should know. */
export async function writePredictions(
  store: Store,
  results: TrialResult[],
  file: string,
  sample: number,
): Promise<{ written: number; notes: string[] }> {
  const tasks = [...groupBy(results, ({ task }) => task).values()];
  const most = tasks.reduce((largest, trials) => Math.max(largest, trials.length), 0);
  if (sample >= most) throw new InputError(`--sample must be below ${most}: no task has more trials.`);
  const chosen = tasks.flatMap((trials) => trials[sample] ?? []);
  const notes = most > 1 ? [`These are sample ${sample} of ${most}. --sample chooses another.`] : [];

  // The harness names its report after the first line's model, and each instance's logs after that line's.
  let model: string | undefined;
  await write(file, '');
  for (const { id } of chosen) {
    const trajectory = await trajectoryOf(store, id);
    if (!trajectory?.agent) continue;
    model = trajectory.agent.model ?? agentOf(trajectory).name;
    break;
  }
  for (const { id, task, status } of chosen) {
    const patch = await store.get(id, FILE.finalPatch);
    if (!patch) notes.push(`${id} (${status}) has no patch, so its prediction is empty.`);
    else if (!isUtf8(patch)) notes.push(`The patch of ${id} is not UTF-8, so its prediction may not apply.`);
    const prediction = {
      instance_id: basename(task),
      model_name_or_path: model ?? 'trialflow',
      model_patch: patch?.toString() ?? '',
    };
    await appendFile(file, `${jsonText(prediction)}\n`);
  }
  return { written: chosen.length, notes };
}
