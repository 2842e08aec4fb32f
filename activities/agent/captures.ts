import { turnSnapshotMs } from '../../core/deadlines';
import { entriesOf } from '../../core/trajectory';
import type { Checkpointer } from '../checkpoint/checkpointer';
import type { Attempt } from '../state/attempt';
import type { Journal } from '../state/journal';
import type { Workspace } from '../workspace/workspace';

export interface CaptureParts {
  context: Attempt;
  journal: Journal;
  workspace: Workspace;
  checkpointer: Checkpointer | undefined;
}

/** What is kept of the sandbox between an agent's actions. The agent is not charged for it, so it shares the time that the deadline can spare. */
export class Captures {
  private spentMs = 0;

  constructor(
    private readonly parts: CaptureParts,
    private readonly timeLeft: () => { toCutoffMs: number; ownMs: number },
  ) {}

  /** Records the workspace as it is after `turn`. `label` tells several of one turn apart. */
  async snapshot(turn: number, label = String(turn), { opens = false } = {}): Promise<void> {
    const { journal, workspace } = this.parts;
    // A fork's parent took none here.
    if ((journal.ahead[0]?.type ?? 'snapshot') !== 'snapshot') return;
    await journal.next('snapshot', turn, async () => {
      const previous = entriesOf(journal.entries, 'snapshot').at(-1)?.data;
      if (!previous) return { data: await workspace.baseline() };
      if ('unavailable' in previous) return { data: previous };
      const now = Date.now();
      const data = await workspace.afterTurn(label, previous.tree, this.spareMs());
      this.spentMs += Date.now() - now;
      return { data: opens && 'tree' in data ? { tree: data.tree, changed: [], opens } : data };
    });
  }

  /** Takes the checkpoint of `turn`, if it is due, while `idle` leaves the sandbox alone. */
  async checkpointDuring<T>(turn: number, idle: () => Promise<T>): Promise<T> {
    const { context, journal, workspace, checkpointer } = this.parts;
    // With more than a reply on record, the sandbox is past this turn.
    if (!checkpointer || journal.ahead.length > 1) return idle();
    const moment = {
      turn,
      entries: journal.entries,
      sandbox: workspace.scripts.sandbox,
      signal: context.signal,
    };
    const { value, waitedMs } = await checkpointer.during(
      { ...moment, isSampled: journal.ahead.length > 0, spareMs: () => this.spareMs() },
      idle,
    );
    this.spentMs += waitedMs;
    return value;
  }

  private spareMs(): number {
    const { toCutoffMs, ownMs } = this.timeLeft();
    return turnSnapshotMs(toCutoffMs, ownMs, this.spentMs);
  }
}
