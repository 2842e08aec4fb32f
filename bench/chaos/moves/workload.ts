import type { Workload } from '../workload';
import { checkMoves } from './check';
import { Engine } from './engine';
import { figuresOf } from './figures';
import { VARIANTS, writeTask, type Variant } from './task';

/** Trials with checkpoints and exact tokens. */
export async function movingTrials(): Promise<Workload<Variant> & { policy: Engine }> {
  const engine = await Engine.start();
  return {
    policy: engine,
    mix: ['plain', 'plain', ...(Object.keys(VARIANTS) as Variant[])],
    hasTokens: true,
    writeTask,
    requestFor: (id, variant) => engine.requestFor(id, variant),
    judge(trials, references, { hits }) {
      const courses = trials.map((trial) => ({
        trial,
        draws: engine.callsOf(trial.id),
        hits: hits.filter((hit) => hit.trial === trial.id).sort((a, b) => a.at - b.at),
      }));
      const findings = references.flatMap((reference) =>
        courses
          .filter(({ trial }) => trial.variant === reference.variant)
          .flatMap((course) => checkMoves(course, reference)),
      );
      return { findings, figures: figuresOf(courses) };
    },
  };
}
