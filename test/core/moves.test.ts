import { expect, test } from '@jest/globals';
import type { Point } from '../../core/checkpoints';
import { planMove } from '../../core/moves';

const FAILED: Point = {
  step: 0,
  turn: 0,
  end: false,
  state: 'failed',
  why: 'lost',
  bytes: 0,
  folder: 'f',
  file: '0.0.json',
};

const plan = (points: Point[], turns: number) =>
  planMove(
    { version: 1, folder: 'f', stay: 0, inherited: 0, points },
    { cause: 'sandbox_lost', turns, earlier: [], needsSandbox: true },
    { checkpoints: {}, verify: 'task' },
  );

test('a trial that loses its sandbox during its first capture begins again', () => {
  expect(plan([FAILED], 1)).toEqual({ kept: 0, turn: 0, dropped_turns: 1, needsSandbox: true });
});

test('one whose captures all failed does not, once it has got further or its agent has ended', () => {
  expect(plan([FAILED, { ...FAILED, turn: 1 }], 2)).toEqual({ refused: 'it has no exact checkpoint (lost)' });
  expect(plan([FAILED, { ...FAILED, turn: 1, end: true }], 1)).toEqual({
    refused: "its agent's end has no exact checkpoint (lost)",
  });
});
