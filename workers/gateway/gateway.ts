import type { Logger } from 'pino';
import type { Registry } from 'prom-client';
import type { Shelf } from '../../activities/programs/shelf';
import type { TaskPins } from '../../activities/task/pin';
import type { Task } from '../../activities/task/task';
import type { Listing } from '../../client/listing';
import type { Trials } from '../../client/trials';
import type { ServerTimeouts } from '../../core/deadlines';
import type { Pool } from '../../core/pool';
import type { Access } from '../access';
import type { MilesDefaults } from './miles/request';

/** What the routes share. No `/v1` trial's state is here, so any number of gateways can serve the same trials. */
export interface Gateway {
  trials: Trials;
  listing: Listing;
  /** Where Temporal's UI lists this namespace's workflows, if that is known. */
  temporalUi: string | undefined;
  timeouts: ServerTimeouts;
  tasksDir: string | undefined;
  pins: TaskPins;
  /** Checks an uploaded task. Without it, none is taken. */
  taskWarnings: ((task: Task) => Promise<string[]>) | undefined;
  /** Set if this gateway knows which tools the workers have. */
  toolsPool: Pool | undefined;
  /** A request may name only an agent that trialflow or this gateway's data directory has. */
  shelf: Shelf;
  maxQueued: number;
  callerGraceSec: number;
  access: Access;
  miles: MilesDefaults;
  /** This process's metrics, its worker's included. */
  registry: Registry;
  log: Logger;
  /** Aborts when the gateway stops, to end the calls that it holds. */
  closing: AbortSignal;
}
