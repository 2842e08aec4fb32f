/** From a journal's snapshots to those in which blocks are looked for. */
import { entriesByStep } from '../task-steps';
import type { Entry } from '../trajectory';
import type { Snapshot } from './blocks';

/** A task step's, in order. The first is the workspace as its agent found it. */
export type StepSnapshots = [Snapshot, ...Snapshot[]];

export const endOf = (snapshots: Snapshot[]): string => snapshots.at(-1)?.tree ?? '';

/**
 * `entries` close with an agent's end. The snapshots from `lastTurn` on are left out of that step, for its final tree to stand in.
 * What a fork inherited before credit began `anew` counts as nobody's edit.
 */
export function snapshotsIn(entries: Entry[], lastTurn: number): StepSnapshots[] | { unavailable: string } {
  const steps = entriesByStep(entries.slice(0, -1)).map((step) =>
    step.filter((entry) => entry.type === 'snapshot'),
  );
  const all = steps.flat();
  const inherited = new Set(all.slice(0, 1 + all.findLastIndex(({ data }) => 'tree' in data && data.anew)));
  const found: StepSnapshots[] = [];
  for (const [index, taken] of steps.entries()) {
    const snapshots: Snapshot[] = [];
    for (const entry of taken) {
      const { turn, data } = entry;
      if ('unavailable' in data) {
        if (inherited.has(entry) && steps.length === 1) continue;
        return { unavailable: `the snapshot after turn ${turn} failed: ${data.unavailable}` };
      }
      if (snapshots.length === 0 && index > 0 && !data.opens) break;
      if (snapshots.length === 0 || inherited.has(entry)) {
        snapshots.push({ step: data.anew ? turn - 1 : turn, tree: data.tree, changed: [] });
      } else if (index < steps.length - 1 || turn < lastTurn) {
        // A program may call the model for something else before a turn's tools have finished.
        const before = snapshots.length > 1 && snapshots.at(-1)?.step === turn ? snapshots.pop() : undefined;
        snapshots.push({
          step: turn,
          tree: data.tree,
          changed: [...new Set([...(before?.changed ?? []), ...data.changed])],
        });
      }
    }
    const [start, ...later] = snapshots;
    if (!start) return { unavailable: `the task's step ${index + 1} began without a snapshot` };
    found.push([start, ...later]);
  }
  return found;
}
