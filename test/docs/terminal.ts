/** A reader's terminal, in which the manual's shell examples run as they are written. */
import { execFile } from 'node:child_process';
import { existsSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { isAlive, killAll, stampOf } from '../../system/processes';
import { findTemporalBinary } from '../../temporal/binary';
import { Deployment } from '../support/deployment';
import { eventually, withoutOperatorSettings } from '../support/processes';
import { tempDir } from '../support/tasks';
import { ROOT } from './manual';

// A reader starts a server in another terminal, and goes on once it is ready. Here it stays on loopback.
const PRELUDE = `set -eo pipefail
trialflow() {
  local ready log
  case $1 in
    serve) ready='gateway ready' && set -- "$@" --host 127.0.0.1 --port "$PORT" ;;
    worker) ready='worker ready' ;;
    *) "$NODE" "$ROOT/dist/cli/main.js" "$@"; return ;;
  esac
  log=$(mktemp -p .)
  "$NODE" "$ROOT/dist/cli/main.js" "$@" >"$log" 2>&1 &
  echo $! >>servers
  until grep "$ready" "$log"; do kill -0 $! || { cat "$log" >&2; return 1; }; sleep 0.1; done
}
npx() { if [[ $1 == tsx ]]; then (cd "$ROOT" && "$NODE" --import tsx "\${@:2}"); else "$@"; fi; }
temporal() { "$TEMPORAL" "$@" --address "$SERVER"; }
curl() { command curl --silent --show-error --fail-with-body --noproxy '*' "$@"; }
`;

export class Terminal {
  readonly cwd = tempDir();
  readonly deployment: Deployment;

  constructor(
    readonly port: number,
    private readonly sandbox: 'local' | 'docker' = 'local',
  ) {
    this.deployment = new Deployment({ sandbox });
  }

  /** Keeps one Temporal server up for all the examples. */
  async open() {
    const holder = this.deployment.cli(['ui']);
    await eventually('Temporal', () => holder.output.stdout.includes('http://'));
  }

  /** Returns what the script printed. Servers that it started go on until `stopServers`. */
  async run(script: string) {
    const { stdout } = await promisify(execFile)('bash', ['-c', PRELUDE + script], {
      cwd: this.cwd,
      env: {
        ...withoutOperatorSettings(),
        ROOT,
        NODE: process.execPath,
        PORT: String(this.port),
        TEMPORAL: findTemporalBinary(),
        SERVER: this.deployment.temporalAddress,
        HARBOR_ENV_TYPE: this.sandbox,
        TRIALFLOW_DATA_DIR: this.deployment.dataDir,
        TRIALFLOW_IMAGES_DIR: process.env.TRIALFLOW_IMAGES_DIR,
      },
    });
    return stdout;
  }

  async stopServers() {
    const list = join(this.cwd, 'servers');
    if (!existsSync(list)) return;
    const servers = readFileSync(list, 'utf8').trim().split('\n').map(Number).map(stampOf);
    rmSync(list);
    await killAll(servers.filter(isAlive));
  }
}
