/** What a fork reads of its parent. */
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import type { Line } from '../core/checkpoints';
import { InputError } from '../core/errors';
import { inheritedPoints, withInherited } from '../core/forks';
import { parseInput } from '../core/parse';
import {
  CHECKPOINT_DEFAULTS,
  forkOfSchema,
  parseTrialId,
  type ForkOf,
  type TrialSpec,
} from '../core/request';
import { beginLine, readLine } from './checkpoints';
import { readRequest, specIn } from './requests';
import { FILE, type Store } from './store';

/** Checkpoints are uploaded behind their trial, so that of a turn which has just begun may be on its way. */
const UPLOAD = { waitMs: 5000, lookMs: 100 };

const namesParent = z.object({ fork_of: z.looseObject({}) });
const forkOnly = z.object({ fork_of: forkOfSchema });

async function specOf(store: Store, id: string): Promise<TrialSpec | null> {
  const stored = await readRequest(store, id);
  return stored && specIn(stored, id);
}

const noParent = (store: Store, { trial }: ForkOf): InputError =>
  new InputError(`${store.location} has no trial "${trial}" to fork. It was deleted, or has not begun.`);

/** A fork's request, with what it leaves out filled in. Any other is given back as it is. */
export async function completeFork(store: Store, id: string, request: unknown): Promise<unknown> {
  if (!namesParent.safeParse(request).success) return request;
  const { fork_of } = parseInput(forkOnly, request, 'Invalid request');
  // Sending a request again must be safe even when the parent has gone.
  const parent = (await specOf(store, fork_of.trial)) ?? (await specOf(store, parseTrialId(id)));
  if (!parent) throw noParent(store, fork_of);
  return withInherited(request, parent);
}

/** What `spec` inherits. Throws an InputError that says why it cannot be had. */
export async function inheritanceOf(
  store: Store,
  spec: TrialSpec,
  fork: ForkOf,
): Promise<Pick<Line, 'points' | 'ground'>> {
  const parent = await specOf(store, fork.trial);
  if (!parent) throw noParent(store, fork);
  const { every_turns } = { ...CHECKPOINT_DEFAULTS, ...parent.checkpoints };
  for (const giveUpAt = Date.now() + UPLOAD.waitMs; ; await sleep(UPLOAD.lookMs)) {
    const line = await readLine(store, fork.trial);
    if (!line)
      throw new InputError(
        `The trial "${fork.trial}" has no checkpoint at any turn. Run it with "checkpoints": {"every_turns": 1}.`,
      );
    const isDue = fork.turn > (line.points.at(-1)?.turn ?? -1) && fork.turn % every_turns === 0;
    if (!isDue || Date.now() > giveUpAt || (await store.has(fork.trial, FILE.result)))
      return { points: inheritedPoints(spec, fork, parent, line), ground: line.ground };
  }
}

/** Begins the line of a fork, or of a group of them. A member takes its `group`'s, which stays when the parent is deleted. */
export async function inheritLine(
  store: Store,
  { id, folder, group }: { id: string; folder: string; group: string | undefined },
  spec: TrialSpec,
  fork: ForkOf,
): Promise<Line['ground']> {
  const groups = group === undefined ? null : await readLine(store, group);
  const inheritance = groups ?? (await inheritanceOf(store, spec, fork));
  await beginLine(store, id, folder, inheritance);
  if (!groups && !(await store.has(fork.trial, FILE.request))) throw noParent(store, fork);
  return inheritance.ground;
}
