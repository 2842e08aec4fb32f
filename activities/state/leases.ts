import { EventEmitter } from 'node:events';
import { existsSync, mkdirSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { InputError } from '../../core/errors';
import { DamagedError } from '../../core/stored';
import { listDir, nullIfMissing, readJson, temporaryBeside } from '../../system/files';
import { Folder } from './folder';
import { Lease, leaseSchema, type LeaseData } from './lease';

export const trialIdOf = (leaseName: string): string => leaseName.slice(0, leaseName.lastIndexOf('@'));
const borrowerOf = (loan: string): string => loan.slice(0, loan.lastIndexOf('+'));

/** A host's slots. They are folders, so they survive a crash and all of the host's processes count the same ones. */
export class Leases {
  /** Emits `freed` when this process releases a slot. */
  readonly events = new EventEmitter().setMaxListeners(0);

  private readonly dir: string;
  /** An empty file for each slot that a trial has borrowed. It counts only while that trial's lease is there. */
  private readonly loansDir: string;

  constructor(
    dataDir: string,
    readonly capacity = 0,
  ) {
    this.dir = join(dataDir, 'slots');
    this.loansDir = join(dataDir, 'loans.v1');
  }

  get names(): string[] {
    return listDir(this.dir);
  }

  get used(): number {
    const { names } = this;
    return names.length + listDir(this.loansDir).filter((loan) => names.includes(borrowerOf(loan))).length;
  }

  /** Lends a lease one more slot, if two are free. The function that it gives returns the slot, as freeing the lease does. */
  lend(leaseName: string, purpose: string): (() => void) | undefined {
    const file = join(this.loansDir, `${leaseName}+${purpose}`);
    const giveBack = (): void => {
      rmSync(file, { force: true });
      this.events.emit('freed');
    };
    mkdirSync(this.loansDir, { recursive: true });
    writeFileSync(file, '');
    // The host has asked for one more trial, which would lose its place in the queue if it found no slot.
    if (this.used < this.capacity) return giveBack;
    giveBack();
    return undefined;
  }

  /** Null if the host is full, or holds a slot for this id that is not an earlier attempt's. */
  take(data: LeaseData): Lease | null {
    const held = this.all(data.trial.id);
    // A later attempt's means that this one was frozen. Another run's or stay's has sandboxes of the same names, until it is reaped.
    const isInTheWay = ({ data: other }: Lease): boolean =>
      other.run_id !== data.run_id || other.stay !== data.stay || other.attempt >= data.attempt;
    if (held.some(isInTheWay)) return null;
    // An earlier attempt took a slot and died before it could say so.
    for (const lease of held) this.free(lease.name);
    const dir = join(this.dir, `${data.trial.id}@${data.stay ? `${data.stay}.` : ''}${data.attempt}`);
    const draft = temporaryBeside(dir);
    mkdirSync(draft, { recursive: true });
    try {
      writeFileSync(join(draft, 'lease.json'), JSON.stringify(data), { flush: true });
      renameSync(draft, dir);
    } finally {
      rmSync(draft, { recursive: true, force: true });
    }
    const lease = new Lease(new Folder(dir), data);
    // Counted after taking: two processes that race for the last slot may both back off, but never both keep it.
    if (this.used <= this.capacity) return lease;
    this.free(lease.name);
    return null;
  }

  /** Throws an InputError if its record cannot be read. */
  get(name: string): Lease | null {
    const file = join(this.dir, name, 'lease.json');
    const data = readJson(file, leaseSchema);
    // A lease comes and goes whole.
    if (!data && existsSync(dirname(file)) && !existsSync(file)) throw new DamagedError(`${file} is missing`);
    return data && new Lease(new Folder(join(this.dir, name)), data);
  }

  /** The ids of the trials that hold a slot. */
  trialIds(): Set<string> {
    return new Set(this.names.map(trialIdOf));
  }

  /** The leases of one trial, or of all, but for those that cannot be read. */
  all(trialId?: string): Lease[] {
    const names = this.names.filter((name) => trialId === undefined || name.startsWith(`${trialId}@`));
    return names.flatMap((name) => {
      try {
        return this.get(name) ?? [];
      } catch (error) {
        if (error instanceof InputError) return [];
        throw error;
      }
    });
  }

  free(name: string): void {
    const dir = join(this.dir, name);
    const discarded = temporaryBeside(dir);
    try {
      renameSync(dir, discarded);
    } catch (error) {
      nullIfMissing(error);
    }
    rmSync(discarded, { recursive: true, force: true });
    for (const loan of listDir(this.loansDir))
      if (borrowerOf(loan) === name) rmSync(join(this.loansDir, loan), { force: true });
    this.events.emit('freed');
  }
}
