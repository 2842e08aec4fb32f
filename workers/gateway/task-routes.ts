import { z } from 'zod';
import { TaskNotFoundError } from '../../activities/task/find';
import { UPLOAD_LIMITS } from '../../activities/task/upload';
import { digestIn, taskNamed } from '../../core/names';
import { findTask } from '../../store/tasks';
import { HttpError } from '../http';
import type { Gateway } from './gateway';
import { takeStreams } from './requests';
import { failure, type Api } from './schemas';

const taskSchema = z.object({ task: z.string().describe('A name that requests can use.') });

export function taskRoutes(app: Api, { trials, pins, taskWarnings }: Gateway): void {
  const upload = {
    operationId: 'uploadTask',
    summary: `Takes a task as a tar of up to ${UPLOAD_LIMITS.mib} MiB and ${UPLOAD_LIMITS.files} files.`,
    response: {
      200: taskSchema.extend({ warnings: z.array(z.string()) }).describe('It is in the store.'),
      403: failure('The gateway lacks --allow-task-upload.'),
      413: failure('The task is too large.'),
    },
  };
  takeStreams(app, (streams) =>
    streams.put('/v1/tasks', { schema: upload }, async (request) => {
      if (!taskWarnings)
        throw new HttpError(403, 'This gateway takes no tasks. Start it with --allow-task-upload.');
      const { sha256, warnings } = await pins.pinUpload(request.raw, taskWarnings);
      return { task: taskNamed(sha256), warnings };
    }),
  );

  const find = {
    operationId: 'findTask',
    summary: 'Whether the store has a task, by its own digest or that of a tar that was uploaded.',
    params: z.object({ name: z.string().refine((name) => digestIn(name), 'must have the form sha256:HEX') }),
    response: { 200: taskSchema.describe('It need not be uploaded.') },
  };
  app.get('/v1/tasks/:name', { schema: find }, async ({ params: { name } }) => {
    const sha256 = await findTask(trials.store, digestIn(name) ?? '');
    if (sha256 === undefined) throw new TaskNotFoundError(name, 'upload it first.');
    return { task: taskNamed(sha256) };
  });
}
