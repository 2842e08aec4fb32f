import type { ServerTimeouts } from '../../core/deadlines';
import type { DoorwaySettings } from './doorway';

/** How one host runs. `cli/options/settings.ts` reads these from flags and variables. */
export interface HostSettings {
  dataDir: string;
  hostId: string;
  tasksDir: string | undefined;
  tokenizersDir: string | undefined;
  imagesDir?: string | undefined;
  maxConcurrent: number;
  pidsLimit: number;
  /** How many images of queued trials it fetches at once. */
  prefetch: number;
  /** No trial is admitted while less than this is free. */
  minFreeDiskMb: number;
  /** Zero keeps them for ever. */
  keepImagesDays: number;
  keepTrialsDays: number;
  timeouts: ServerTimeouts;
  doorway: DoorwaySettings;
}
