import type Docker from 'dockerode';
import { having, LABEL } from './labels';

const INTERVAL_MS = 400;

/** Asks the engine which of the host's containers are paused: one question at a time, and only while somebody wants to know. */
export class Pulse {
  private paused = new Set<string>();
  private answeredAt = 0;
  /** Since the first question that is open, or that failed. */
  private silentSince?: number;
  private isAsking = false;

  constructor(
    private readonly docker: Docker,
    private readonly hostId: string,
  ) {}

  of(containerId: string): { silentMs: number; isPaused: boolean } {
    const ageMs = Date.now() - this.answeredAt;
    // What was learnt before a time in which nobody asked says nothing about now.
    if (!this.isAsking && ageMs > 5 * INTERVAL_MS) [this.paused, this.silentSince] = [new Set(), undefined];
    if (!this.isAsking && ageMs > INTERVAL_MS) void this.ask();
    return {
      silentMs: Date.now() - (this.silentSince ?? Date.now()),
      isPaused: this.paused.has(containerId),
    };
  }

  private async ask(): Promise<void> {
    this.isAsking = true;
    this.silentSince ??= Date.now();
    const filters = { ...having({ [LABEL.host]: this.hostId }), status: ['paused'] };
    const listed = await this.docker.listContainers({ filters }).catch(() => undefined);
    if (listed) [this.paused, this.silentSince] = [new Set(listed.map(({ Id }) => Id)), undefined];
    this.answeredAt = Date.now();
    this.isAsking = false;
  }
}
