import { randomUUID } from 'node:crypto';
import { mkdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { messageOf } from '../core/errors';
import { listDir, readIntact, writeAtomic, writeOnce } from '../system/files';
import { withLock } from '../system/lock';
import { isAlive, processStampSchema, stampRecord } from '../system/processes';
import { ensureTemporalBinary } from './binary';
import {
  awaitReady,
  devServerSchema,
  freePort,
  LOOPBACK,
  spawnDevServer,
  stopDevServer,
  type DevServer,
} from './dev-server';

const USUAL_UI_PORT = 8233;
const WATCH_INTERVAL_MS = 500;
const START_TRIES = 3;

/**
 * A hold on the Temporal server of a data directory. The first holder starts it, any holder restarts it if it dies,
 * and the last one stops it. If all are killed it stays up, for the next to find.
 */
export class EmbeddedTemporal {
  private readonly holderFile: string;
  private server?: DevServer;
  private watch?: NodeJS.Timeout;
  private restarting?: Promise<void>;

  private constructor(
    private readonly dir: string,
    private readonly notify: (message: string) => void,
  ) {
    this.holderFile = join(dir, 'holders', randomUUID());
  }

  static async hold(dataDir: string, notify: (message: string) => void): Promise<EmbeddedTemporal> {
    const embedded = new EmbeddedTemporal(join(dataDir, 'temporal'), notify);
    mkdirSync(join(embedded.dir, 'holders'), { recursive: true });
    writeOnce(embedded.holderFile, stampRecord(process.pid));
    try {
      await embedded.ensure();
    } catch (error) {
      await embedded.release();
      throw error;
    }
    embedded.watch = setInterval(() => embedded.restartIfDead(), WATCH_INTERVAL_MS).unref();
    return embedded;
  }

  get address(): string {
    return `${LOOPBACK}:${this.server?.port}`;
  }

  get uiUrl(): string {
    return `http://${LOOPBACK}:${this.server?.ui_port}`;
  }

  async release(): Promise<void> {
    clearInterval(this.watch);
    await this.restarting;
    await this.locked(async () => {
      rmSync(this.holderFile, { force: true });
      const server = this.recorded();
      if (server && !this.hasOtherHolders()) await stopDevServer(server);
    });
  }

  private restartIfDead(): void {
    if (this.restarting || (this.server && isAlive(this.server.process))) return;
    this.notify('The embedded Temporal server has died. Restarting it.');
    this.restarting = this.ensure()
      .catch((error: unknown) => this.notify(messageOf(error)))
      .finally(() => (this.restarting = undefined));
  }

  private ensure(): Promise<void> {
    return this.locked(async () => {
      let server = this.recorded();
      for (let tries = 1; ; tries++) {
        if (!server || !isAlive(server.process)) server = await this.start(server, tries === 1);
        try {
          await awaitReady(server, this.dir);
          this.server = server;
          return;
        } catch (error) {
          // Another program may have taken a port between our look and the server's.
          if (tries === START_TRIES || isAlive(server.process)) throw error;
        }
      }
    });
  }

  private async start(previous: DevServer | null, firstTry: boolean): Promise<DevServer> {
    const binary = await ensureTemporalBinary(this.notify);
    // Whoever is connected knows only the old port.
    const inUse = previous && (this.server !== undefined || (firstTry && this.hasOtherHolders()));
    const port = inUse ? previous.port : await freePort();
    const uiPort = await freePort(firstTry ? (previous?.ui_port ?? USUAL_UI_PORT) : 0);
    return spawnDevServer(binary, this.dir, port, uiPort, (server) =>
      writeAtomic(join(this.dir, 'server.json'), JSON.stringify(server)),
    );
  }

  private recorded(): DevServer | null {
    return readIntact(join(this.dir, 'server.json'), devServerSchema);
  }

  private hasOtherHolders(): boolean {
    const files = listDir(join(this.dir, 'holders')).map((name) => join(this.dir, 'holders', name));
    const alive = files.filter((file) => {
      const holder = readIntact(file, processStampSchema);
      if (holder && isAlive(holder)) return true;
      rmSync(file, { force: true });
      return false;
    });
    return alive.some((file) => file !== this.holderFile);
  }

  private locked(work: () => Promise<void>): Promise<void> {
    return withLock(join(this.dir, 'server'), work);
  }
}
