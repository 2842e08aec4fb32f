/** A route's zod schemas parse its input, type its handler and make its part of the OpenAPI document. */
import swagger from '@fastify/swagger';
import type { FastifyInstance, FastifySchema, FastifyTypeProvider } from 'fastify';
import { z } from 'zod';
import { parseInput } from '../../core/parse';
import { idSchema } from '../../core/request';

interface ZodTypes extends FastifyTypeProvider {
  validator: z.output<this['schema']>;
}
const typed = (app: FastifyInstance) => app.withTypeProvider<ZodTypes>();
export type Api = ReturnType<typeof typed>;

export const idParams = z.object({ id: idSchema });

const errorSchema = z
  .object({ error: z.object({ message: z.string(), code: z.string().optional() }) })
  .meta({ id: 'Error' });
export const failure = (description: string): z.ZodType => errorSchema.describe(description);
export const bytes = (description: string): object => ({
  description,
  content: { 'application/octet-stream': { schema: {} } },
});

/** Turns the zod schemas inside `value` into JSON Schema. Those with an `id` move to `components`. */
function asJson(value: object, components: object): FastifySchema {
  const text = JSON.stringify(value, function (this: Record<string, unknown>, key, plain: unknown) {
    const schema = this[key];
    if (!(schema instanceof z.ZodType)) return plain;
    // Later versions may add fields to a response, which is how zod describes an object as input.
    const { items, $defs } = z.toJSONSchema(z.array(schema), { io: 'input' });
    Object.assign(components, $defs);
    return items;
  });
  return JSON.parse(text.replaceAll('#/$defs/', '#/components/schemas/')) as FastifySchema;
}

/** Adds the routes that `declare` makes, and the document that describes them. */
export function documentedRoutes(app: FastifyInstance, declare: (api: Api) => void): void {
  const schemas = {};
  const bodyIsOptional = new Set<string | undefined>();
  for (const path of ['/openapi.json', '/v1/openapi.json']) app.get(path, () => app.swagger());

  void app.register(swagger, {
    convertConstToEnum: false,
    openapi: {
      openapi: '3.1.0',
      info: { title: 'trialflow', version: '1' },
      security: [{ bearer: [] }, { basic: [] }, {}],
      components: {
        securitySchemes: {
          bearer: { type: 'http', scheme: 'bearer' },
          basic: { type: 'http', scheme: 'basic' },
        },
      },
    },
    transform: ({ url, route: { schema = {} } }) => {
      if (schema.body instanceof z.ZodType && schema.body.safeParse(undefined).success)
        bodyIsOptional.add(schema.operationId);
      const other = failure('400 invalid, 401 or 403 not allowed, 404 unknown, 503 Temporal is away.');
      const response = { ...(schema.response as object), default: other };
      return { url, schema: asJson({ ...schema, response }, schemas) };
    },
    transformObject: (document) => {
      if (!('openapiObject' in document)) return document.swaggerObject;
      const { components, paths = {} } = document.openapiObject;
      // The plugin calls every body required.
      for (const post of Object.values(paths).map((path) => path?.post))
        if (bodyIsOptional.has(post?.operationId))
          Object.assign(post?.requestBody ?? {}, { required: false });
      Object.assign(components?.schemas ?? {}, schemas);
      return document.openapiObject;
    },
  });

  void app.register((api, _options, done) => {
    // Fastify's own validation cannot tell a missing body from null, so this hook parses instead. It follows a route's own `preValidation`.
    api.setValidatorCompiler(() => () => true);
    api.addHook('preHandler', (request, _reply, next) => {
      const { querystring, params, body } = request.routeOptions.schema ?? {};
      if (querystring instanceof z.ZodType)
        request.query = parseInput(querystring, request.query, 'Invalid query');
      for (const [name, schema] of Object.entries<z.ZodType>(
        params instanceof z.ZodObject ? params.shape : {},
      )) {
        const values = request.params as Record<string, unknown>;
        values[name] = parseInput(schema, values[name], `Invalid ${name} ${JSON.stringify(values[name])}`);
      }
      if (body instanceof z.ZodType) request.body = parseInput(body, request.body, 'Invalid request');
      next();
    });
    // A response's schema only describes it: a result may hold keys and values from a later version.
    api.setSerializerCompiler(() => (data) => JSON.stringify(data));
    declare(typed(api));
    done();
  });
}
