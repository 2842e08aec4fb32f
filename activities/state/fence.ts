import { statSync, writeFileSync } from 'node:fs';
import { nullIfMissing } from '../../system/files';
import type { Folder } from './folder';

/** This attempt no longer speaks for its trial, and must change nothing. */
export class FencedError extends Error {}

const showsClosed = (files: string[]): boolean => files.length === 0 || files.includes('closed');

/** Keeps an attempt that has been superseded, in any process, from acting for its trial. */
export class Fence {
  constructor(private readonly folder: Folder) {}

  get isClosed(): boolean {
    return showsClosed(this.folder.files());
  }

  /** False for a slot that was taken by an attempt which Temporal had already given up on. */
  get wasClaimed(): boolean {
    return this.folder.files().some((name) => name.startsWith('claim-'));
  }

  /** When this attempt last claimed the phase, if it has. */
  claimedAt(phase: string, attempt: number): number | undefined {
    return statSync(this.folder.path(`claim-${phase}.${attempt}`), { throwIfNoEntry: false })?.mtimeMs;
  }

  /** Fences every earlier attempt at `phase`. */
  claim(phase: string, attempt: number): void {
    this.assertCurrent(phase, attempt);
    writeFileSync(this.folder.path(`claim-${phase}.${attempt}`), '');
  }

  assertCurrent(phase: string, attempt: number): void {
    const files = this.folder.files();
    if (showsClosed(files)) throw new FencedError('the trial is over');
    if (this.folder.numbered(`claim-${phase}`, files).some((claimed) => claimed > attempt))
      throw new FencedError('a later attempt took over');
  }

  /** Fences every phase, so that nothing is made or sampled behind the back of cleanup. */
  close(): void {
    try {
      writeFileSync(this.folder.path('closed'), '');
    } catch (error) {
      nullIfMissing(error);
    }
  }
}
