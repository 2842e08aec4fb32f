/** Whether a trial that has lost its host or sandbox may go on elsewhere, and from which checkpoint. */
import type { Line, Position } from './checkpoints';
import type { Loss } from './errors';
import { CHECKPOINT_DEFAULTS, type TrialSpec } from './request';
import type { Move } from './result';

export interface Departure extends Loss {
  /** The moves so far. */
  earlier: Pick<Move, 'cause' | 'dropped_turns'>[];
  /** The last task step whose agent is known to have ended. */
  endedStep?: number | undefined;
  /** False once all that is left to do can be done from the store. */
  needsSandbox: boolean;
}

export interface Resumption {
  /** How many of the line's points stay. With none, the trial begins again. */
  kept: number;
  turn: number | null;
  dropped_turns: number;
  needsSandbox: boolean;
}

type Terms = Pick<TrialSpec, 'checkpoints' | 'verify'>;

/** Whether restoring it gives all that the rest of the trial depends on. Processes are no part of a fresh verification. */
export const isFaithful = ({ state, end }: Position, { verify }: Terms): boolean =>
  state === 'exact' || state === 'spent' || (end && state === 'inexact' && verify === 'fresh');

function resumption(line: Line, departure: Departure, terms: Terms): Resumption | { refused: string } {
  const { points, inherited } = line;
  const { endedStep, needsSandbox } = departure;
  const turns = Math.max(departure.turns ?? 0, points.at(-1)?.turn ?? 0);
  if (endedStep !== undefined && !points.some(({ end, step }) => end && step >= endedStep))
    return { refused: 'the agent had ended, and its last checkpoint had not reached the store' };
  // The loss itself may be what made the first capture fail.
  const hasNone = points.every(({ state, end }) => state === 'failed' && !end);
  if (hasNone && turns <= 1) return { kept: 0, turn: 0, dropped_turns: turns, needsSandbox };

  // Going back past an agent's end would give it a second try.
  const floor = Math.max(
    inherited - 1,
    points.findLastIndex(({ end }) => end),
  );
  const at = points.findLastIndex(
    (point, index) =>
      index >= floor && (index === inherited - 1 || !needsSandbox || isFaithful(point, terms)),
  );
  const [point, last] = [points[at], points.at(-1)];
  if (!point) {
    const why = points[Math.max(floor, 0)]?.why;
    const which = last?.end ? "its agent's end has no exact checkpoint" : 'it has no exact checkpoint';
    return { refused: why === undefined ? which : `${which} (${why})` };
  }
  const isOver = point.end && point === last;
  return {
    kept: at + 1,
    turn: isOver ? null : point.turn,
    dropped_turns: turns - point.turn,
    needsSandbox: needsSandbox && point.state !== 'spent',
  };
}

/** Dropped turns are drawn again, which favours short attempts, so losses are bounded. A drain is the operator's wish. */
export function planMove(line: Line, departure: Departure, terms: Terms): Resumption | { refused: string } {
  const found = resumption(line, departure, terms);
  if ('refused' in found || departure.cause === 'drained') return found;
  const { max_moves, max_dropped_turns } = { ...CHECKPOINT_DEFAULTS, ...terms.checkpoints };
  const losses = departure.earlier.filter(({ cause }) => cause !== 'drained');
  const dropped = losses.reduce((sum, move) => sum + move.dropped_turns, found.dropped_turns);
  if (losses.length >= max_moves) return { refused: `checkpoints.max_moves is ${max_moves}` };
  return dropped > max_dropped_turns
    ? {
        refused: `that would drop ${dropped} turns, and checkpoints.max_dropped_turns is ${max_dropped_turns}`,
      }
    : found;
}
