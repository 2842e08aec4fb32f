import { EventEmitter } from 'node:events';
import { mkdirSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { listDir, nullIfMissing, readJson, temporaryBeside } from '../files';
import { Lease, leaseSchema, type LeaseData } from './lease';

/** A host's slots. They are folders, so they survive a crash and all of the host's processes count the same ones. */
export class Leases {
  /** Emits `freed` when this process releases a slot. */
  readonly events = new EventEmitter().setMaxListeners(0);

  constructor(
    private readonly dir: string,
    readonly capacity: number,
  ) {}

  get names(): string[] {
    return listDir(this.dir);
  }

  get used(): number {
    return this.names.length;
  }

  /** Null if the host is full, or holds a slot for this id that is not an earlier attempt's. */
  take(data: LeaseData): Lease | null {
    const held = this.all(data.trial.id);
    // A later attempt's means that this one was frozen. Another run's has sandboxes of the same names, until it is reaped.
    if (held.some((lease) => lease.data.run_id !== data.run_id || lease.data.attempt >= data.attempt))
      return null;
    // An earlier attempt took a slot and died before it could say so.
    for (const lease of held) this.free(lease);
    const dir = join(this.dir, `${data.trial.id}@${data.attempt}`);
    const draft = temporaryBeside(dir);
    mkdirSync(draft, { recursive: true });
    try {
      writeFileSync(join(draft, 'lease.json'), JSON.stringify(data), { flush: true });
      renameSync(draft, dir);
    } finally {
      rmSync(draft, { recursive: true, force: true });
    }
    const lease = new Lease(dir, data);
    // Counted after taking: two processes that race for the last slot may both back off, but never both keep it.
    if (this.used <= this.capacity) return lease;
    this.free(lease);
    return null;
  }

  get(name: string): Lease | null {
    const data = readJson(join(this.dir, name, 'lease.json'), leaseSchema);
    return data && new Lease(join(this.dir, name), data);
  }

  /** The ids of the trials that hold a slot. */
  trialIds(): Set<string> {
    return new Set(this.names.map((name) => name.slice(0, name.lastIndexOf('@'))));
  }

  /** The leases of one trial, or of all. */
  all(trialId?: string): Lease[] {
    const names = this.names.filter((name) => trialId === undefined || name.startsWith(`${trialId}@`));
    return names.flatMap((name) => this.get(name) ?? []);
  }

  free(lease: Lease): void {
    const discarded = temporaryBeside(lease.dir);
    try {
      renameSync(lease.dir, discarded);
    } catch (error) {
      nullIfMissing(error);
    }
    rmSync(discarded, { recursive: true, force: true });
    this.events.emit('freed');
  }
}
