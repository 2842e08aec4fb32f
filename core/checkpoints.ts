/** A checkpoint is a position in a trial's journal, and the files that changed since the one before. */
import { z } from 'zod';
import { InputError } from './errors';
import type { TrialSpec } from './request';
import { stopReasonSchema, type Checkpoints } from './result';
import { entrySchema } from './trajectory';

/** Enough to see a pattern, and few enough for a workflow history. */
const MAX_LISTED_PROBLEMS = 10;

const storedFile = z.object({ file: z.string(), sha256: z.string() });

const verdict = z.object({
  rewards: z.record(z.string(), z.number()),
  reward: z.number(),
  timed_out: z.boolean(),
  broken: z.string().optional(),
  verifier_broken: z.boolean().optional(),
  evidence: z.string().optional(),
  tests: z.union([
    z.object({ resolved: z.boolean(), f2p_pass: z.int(), f2p_total: z.int(), p2p_nonpass: z.int() }),
    z.object({ missing: z.string() }),
  ]),
});

const stepFindings = z.object({
  name: z.string(),
  stop_reason: stopReasonSchema.optional(),
  verdict: verdict.optional(),
  not_run: z.string().optional(),
});

/** Digests of what the policy is prompted with, besides the journal. */
export const promptingSchema = z.object({ tools: z.string(), tokenizer: z.string().optional() });
export type Prompting = z.output<typeof promptingSchema>;

export const checkpointSchema = z.object({
  version: z.literal(1),
  /** Those since the checkpoint before. */
  entries: z.array(entrySchema),
  /** A list of paths to remove, then an archive to unpack. The first also has the `names` in the folders that the set-up changed. */
  layer: z.object({
    removed: storedFile.optional(),
    archive: storedFile.optional(),
    names: storedFile.optional(),
  }),
  /** What the task's earlier steps came to. */
  steps: z.array(stepFindings),
  prompting: promptingSchema.optional(),
  /** As the policy gets them. Only the first has them. */
  tools: z.array(z.looseObject({})).optional(),
});
export type Checkpoint = z.output<typeof checkpointSchema>;
export type Layer = Checkpoint['layer'];

/** A checkpoint's place in its trial. */
export const positionSchema = z.object({
  step: z.int(),
  /** It comes before this turn is sampled, unless it is at the `end` of the step's agent. */
  turn: z.int(),
  end: z.boolean(),
  /** The last two have no files: the capture `failed`, or the sandbox was `spent`, which settles the reward. */
  state: z.enum(['exact', 'inexact', 'failed', 'spent']),
  why: z.string().optional(),
  bytes: z.int(),
});
export type Position = z.output<typeof positionSchema>;

const point = positionSchema.extend({ folder: z.string(), file: z.string() });
export type Point = z.output<typeof point>;

const ground = z.object({
  task: z.object({ sha256: z.string(), dir: z.string() }),
  /** The paths in a local sandbox's archives are relative to its folder. */
  is_local: z.boolean(),
  /** A digest. The config decides which commands a recorded reply holds. */
  agent_config: z.string(),
  began_at: z.number(),
});
/** What a line of checkpoints began from. */
export type Ground = z.output<typeof ground>;

/** A trial's checkpoints in order, those that it inherited first. */
export const lineSchema = z.object({
  version: z.literal(1),
  /** Where its own go. */
  folder: z.string(),
  /** Counts its moves. Only a host that has this stay may add to the line. */
  stay: z.int(),
  inherited: z.int(),
  ground: ground.optional(),
  points: z.array(point),
});
export type Line = z.output<typeof lineSchema>;

export const hasFiles = ({ state }: Position): boolean => state === 'exact' || state === 'inexact';

/** The first turn whose tokens are the trial's to train on. */
export const firstOwnTurn = ({ fork_of }: Pick<TrialSpec, 'fork_of'>): number =>
  fork_of && !fork_of.train_prefix ? fork_of.turn : 0;

export function overviewOf({ points, inherited }: Pick<Line, 'points' | 'inherited'>): Checkpoints {
  const turnsOf = (chosen: Point[]): number[] => [
    ...new Set(chosen.flatMap(({ turn, end }) => (end ? [] : turn))),
  ];
  const last = points.at(-1);
  const stepBegins = 1 + points.slice(0, -1).findLastIndex(({ end }) => end);
  const resumable = turnsOf(points.slice(stepBegins).filter(({ state }) => state === 'exact'));
  const problems = points.flatMap(({ turn, end, why }, at) =>
    why === undefined || why === points[at - 1]?.why ? [] : { turn: end ? null : turn, why },
  );
  return {
    turns: turnsOf(points.filter(hasFiles)),
    exact: turnsOf(points.filter(({ state }) => state === 'exact')),
    resume_turn: resumable.at(-1) ?? null,
    end: last?.end && (last.state === 'exact' || last.state === 'inexact') ? last.state : null,
    bytes: points.slice(inherited).reduce((sum, { bytes }) => sum + bytes, 0),
    problems: problems.slice(0, MAX_LISTED_PROBLEMS),
  };
}

/** Such as "0 to 4, 6, 8". */
export function listTurns(turns: number[]): string {
  const runs: number[][] = [];
  for (const turn of turns)
    if (runs.at(-1)?.at(-1) === turn - 1) runs.at(-1)?.push(turn);
    else runs.push([turn]);
  return runs.map((run) => (run.length > 2 ? [run[0], run.at(-1)].join(' to ') : run.join(', '))).join(', ');
}

/** The points of trial `id` up to that of `turn`. Throws an InputError that names the turns which have one. */
export function pointsUpTo(id: string, points: Point[], turn: number): Point[] {
  // A step whose time ran out before a reply leaves that turn to the next.
  const at = points.findLastIndex((each) => each.turn === turn && !each.end);
  const found = points[at];
  if (found && hasFiles(found)) return points.slice(0, at + 1);
  const { turns } = overviewOf({ points, inherited: 0 });
  throw new InputError(
    `The trial "${id}" has no checkpoint at turn ${turn}${found?.why === undefined ? '' : `: ${found.why}`}. ` +
      (turns.length > 0 ? `These turns have one: ${listTurns(turns)}.` : 'No turn has one.'),
  );
}
