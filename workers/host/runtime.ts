import { makeTelemetryFilterString, Runtime, type LogLevel, type LogMetadata } from '@temporalio/worker';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import type { Logger } from 'pino';
import { InputError, messageOf } from '../../core/errors';

/** The workflow code that `npm run build` bundled. Tests run the sources against the same bundle. */
export function workflowBundle(): { codePath: string } {
  const codePath = [
    join(__dirname, '..', '..', 'workflow-bundle.js'),
    join(__dirname, '..', '..', 'dist', 'workflow-bundle.js'),
  ].find(existsSync);
  if (codePath === undefined) throw new InputError('The workflow bundle is missing. Run "npm run build".');
  return { codePath };
}

/** Phases log their own failures. The rest is how activity-only workers start and how a full host stops. */
const ROUTINE = /^Activity failed|^No workflows registered|custom slot supplier `reserveSlot`/;

/** Sends the SDK's logs to ours, and leaves signals to the command. Once per process. */
export function installRuntime(logger: Logger): void {
  const log = (level: LogLevel, message: string, meta: LogMetadata = {}): void => {
    const workflow = meta.workflowId as unknown;
    const fields = {
      source: 'temporal',
      trial: workflow,
      error: meta.error === undefined ? undefined : messageOf(meta.error),
    };
    const isRoutine = ROUTINE.test(message);
    logger[level === 'ERROR' && !isRoutine ? 'error' : level === 'WARN' && !isRoutine ? 'warn' : 'debug'](
      fields,
      message,
    );
  };
  const at =
    (level: LogLevel) =>
    (message: string, meta?: LogMetadata): void =>
      log(level, message, meta);
  Runtime.install({
    shutdownSignals: [],
    logger: {
      log,
      trace: at('TRACE'),
      debug: at('DEBUG'),
      info: at('INFO'),
      warn: at('WARN'),
      error: at('ERROR'),
    },
    telemetryOptions: {
      logging: { filter: makeTelemetryFilterString({ core: 'ERROR', other: 'ERROR' }), forward: {} },
    },
  });
}
