import { destination, pino, type Logger } from 'pino';

/** JSON lines on standard error, or in a file. */
export function createLogger(level: string, file?: string): Logger {
  const formatters = { level: (label: string): object => ({ level: label }) };
  return pino(
    { level, formatters, timestamp: pino.stdTimeFunctions.isoTime },
    destination({ dest: file ?? 2, sync: true }),
  );
}
